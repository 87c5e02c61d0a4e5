// D = A x B^T on one matrix instruction, for clang to compile. Each of two waves owns SIZE rows and 2 x SIZE columns.
// The includer defines NAME, SIZE, FACTOR and SUM (the operands' vector types), ELEMENT, COUNT, STRIDE, ROW and MMA.
// A lane takes consecutive bytes of a row: any order of k that A and B share gives the same product.

kernel __attribute__((reqd_work_group_size(2 * LANES, 1, 1)))
void NAME(global const int *a, global const int *b, global ELEMENT *d, int m, int n, int words) {
  enum { STEP = sizeof(FACTOR) / 4 * GROUPS, PITCH = 2 * STEP + 8 };
  local int tile[2][2 * SIZE][PITCH] __attribute__((aligned(32)));
  int item = __builtin_amdgcn_workitem_id_x(), wave = item / LANES, lane = item % LANES, group = lane / SIZE;
  int i0 = __builtin_amdgcn_workgroup_id_x() * 2 * SIZE, j0 = __builtin_amdgcn_workgroup_id_y() * 2 * SIZE;
  SUM sums[2] = {0, 0};
  for (int k0 = 0; k0 < words; k0 += 2 * STEP) {
#pragma nounroll
    for (int at = item; at < 4 * SIZE * STEP; at += 2 * LANES) {
      int row = at / (2 * STEP), k = at % (2 * STEP);
      tile[0][row][k] = i0 + row < m && k0 + k < words ? a[(long)(i0 + row) * words + k0 + k] : 0;
      tile[1][row][k] = j0 + row < n && k0 + k < words ? b[(long)(j0 + row) * words + k0 + k] : 0;
    }
    BARRIER;
    for (int step = 0; step < 2; step++)
      for (int j = 0; j < 2; j++) {
        int k = step * STEP + group % GROUPS * (STEP / GROUPS);
        FACTOR x = *(local FACTOR *)&tile[0][wave * SIZE + lane % SIZE][k];
        FACTOR y = *(local FACTOR *)&tile[1][j * SIZE + lane % SIZE][k];
        SUM c = sums[j];
        sums[j] = MMA;
      }
    BARRIER;
  }
#pragma unroll
  for (int j = 0; j < 2; j++)
#pragma unroll
    for (int r = 0; r < COUNT; r++) {
      int row = i0 + wave * SIZE + (ROW), column = j0 + j * SIZE + lane % SIZE;
      if (row < m && column < n) d[(long)row * n + column] = sums[j][r * STRIDE];
    }
}
