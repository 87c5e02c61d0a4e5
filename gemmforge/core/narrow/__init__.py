"""Narrow and scaled types on any chip that has lane operations. Plugins import none of this.

| module | job |
|---|---|
| `ways` | lists the ways to serve a problem, each of which leaves the GEMM a simpler one |
| `operand_passes` | before the GEMM: exact copies in a type that the chip has, and sums of codes |
| `gemm_scales` | in the GEMM: scales and zero points, applied to an operand or to the sums |
| `result_passes` | after it: D's codes, scales and amax |
| `rounding` | the formulas that give the host and every chip the same codes |
| `stacks`, `sweep` | what those passes share: the call's arrays, and each lane's part of them |
"""
