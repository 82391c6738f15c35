// RUN: %opt --form-matmuls --live-rows --split-input-file %s | %filecheck %s

// The rows whose tangent is not all zero are gathered, multiplied, and put back among zeros.
// CHECK-LABEL: @backward
// CHECK-SAME: fusecut.size = "[[ROWS:slive0_[0-9]+]]"
// CHECK: torch.aten.index_select
// CHECK: "fusecut.matmul"{{.*}}[[ROWS]]{{.*}}-> !torch.vtensor<[?,512],f32>
!rows = !torch.vtensor<[4096,512],f32>
!w = !torch.vtensor<[512,512],f32>
func.func @backward(%w: !w, %g: !rows {fusecut.role = "tangent"}) -> !rows attributes {fusecut.live_rows = "skip"} {
  %d = torch.aten.mm %g, %w : !rows, !w -> !rows
  return %d : !rows
}

// -----

// The other half gives a flag for each row.
// CHECK-LABEL: @backward
// CHECK-NOT: fusecut.matmul
// CHECK: torch.aten.ne.Scalar
// CHECK: return {{.*}} : !torch.vtensor<[4096],i1>
!rows = !torch.vtensor<[4096,512],f32>
!w = !torch.vtensor<[512,512],f32>
func.func @backward(%w: !w, %g: !rows {fusecut.role = "tangent"}) -> !rows attributes {fusecut.live_rows = "count"} {
  %d = torch.aten.mm %g, %w : !rows, !w -> !rows
  return %d : !rows
}

// -----

// After an op that mixes the rows, all are live.
// CHECK-LABEL: @backward
// CHECK: "fusecut.matmul"{{.*}}-> !torch.vtensor<[?,512],f32>
// CHECK: torch.aten.cumsum
// CHECK: "fusecut.matmul"{{.*}}-> !torch.vtensor<[4096,512],f32>
!rows = !torch.vtensor<[4096,512],f32>
func.func @backward(%g: !rows {fusecut.role = "tangent"}, %w: !torch.vtensor<[512,512],f32>) -> !rows attributes {fusecut.live_rows = "skip"} {
  %zero = torch.constant.int 0
  %none = torch.constant.none
  %h = torch.aten.mm %g, %w : !rows, !torch.vtensor<[512,512],f32> -> !rows
  %s = torch.aten.cumsum %h, %zero, %none : !rows, !torch.int, !torch.none -> !rows
  %d = torch.aten.mm %s, %w : !rows, !torch.vtensor<[512,512],f32> -> !rows
  return %d : !rows
}
