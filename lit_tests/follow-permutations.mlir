// RUN: %opt --follow-permutations %s | %filecheck %s

!keys = !torch.vtensor<[24],f32>
!order = !torch.vtensor<[24],si64>
!rows = !torch.vtensor<[24,8],f32>
!args = tuple<!torch.int, !order, !rows, !torch.int>

// CHECK-LABEL: @by_a_permutation
// CHECK: %[[Q:.*]] = "fusecut.update"{{.*}}[24],si64>
// CHECK: %[[G:.*]] = torch.aten.index_select %arg2, %{{.*}}, %[[Q]]
// CHECK-NEXT: torch.aten.add.Tensor %arg1, %[[G]]
func.func @by_a_permutation(%keys: !keys, %x: !rows, %g: !rows) -> !rows {
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %no = torch.constant.bool false
  %_, %p = torch.aten.sort %keys, %zero, %no : !keys, !torch.int, !torch.bool -> !keys, !order
  %args = builtin.unrealized_conversion_cast %zero, %p, %g, %one : !torch.int, !order, !rows, !torch.int to !args
  %r = "fusecut.update"(%x, %args) {fusecut.op = "aten.index_add_.default"} : (!rows, !args) -> !rows
  return %r : !rows
}

// CHECK-LABEL: @not_by_other_indices
// CHECK-NOT: index_select
// CHECK: return
func.func @not_by_other_indices(%p: !order, %x: !rows, %g: !rows) -> !rows {
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %args = builtin.unrealized_conversion_cast %zero, %p, %g, %one : !torch.int, !order, !rows, !torch.int to !args
  %r = "fusecut.update"(%x, %args) {fusecut.op = "aten.index_add_.default"} : (!rows, !args) -> !rows
  return %r : !rows
}
