crr f16 f16 f16 f16 f16
A on 16 bytes, B on 16 bytes, D on 16 bytes, ordinary strides
tile=16x8x8,waves=1x1,atom=toy,swap=no,lowering=skewed,routes=direct/direct,stages=2,prefetch=1,subtile=0x0,cluster=1x1,resident=1,group=8,overlap=none,chunk=0,remainders=split/split/split,edges=auto/auto/auto
