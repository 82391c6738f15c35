// RUN: %opt --slim-pooling %s | %filecheck %s

!x = !torch.vtensor<[1,8,8],f32>
!i = !torch.vtensor<[1,8,8],si64>
!ints = !torch.list<int>

// CHECK-LABEL: @from_forward
// CHECK: %[[SHORT:.*]] = torch.aten._to_copy {{.*}}si16>
// CHECK: %[[EMPTY:.*]] = torch.aten.empty_strided
// CHECK: %[[LONG:.*]] = torch.aten._to_copy %[[SHORT]]
// CHECK: max_pool2d_with_indices_backward %arg1, %[[EMPTY]], {{.*}}%[[LONG]]
func.func @from_forward(%x: !x, %g: !x) -> !x {
  %no = torch.constant.bool false
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %zeros = torch.prim.ListConstruct %zero : (!torch.int) -> !ints
  %ones = torch.prim.ListConstruct %one : (!torch.int) -> !ints
  %y, %i = torch.aten.max_pool2d_with_indices %x, %ones, %ones, %zeros, %ones, %no : !x, !ints, !ints, !ints, !ints, !torch.bool -> !x, !i
  %d = torch.aten.max_pool2d_with_indices_backward %g, %x, %ones, %ones, %zeros, %ones, %no, %i {fusecut.origin = "backward"} : !x, !x, !ints, !ints, !ints, !ints, !torch.bool, !i -> !x
  return %d : !x
}

// CHECK-LABEL: @not_from_the_caller
// CHECK-NOT: _to_copy
// CHECK: max_pool2d_with_indices_backward %arg1, %arg0, {{.*}}%arg2
func.func @not_from_the_caller(%x: !x, %g: !x, %i: !i) -> !x {
  %no = torch.constant.bool false
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %zeros = torch.prim.ListConstruct %zero : (!torch.int) -> !ints
  %ones = torch.prim.ListConstruct %one : (!torch.int) -> !ints
  %d = torch.aten.max_pool2d_with_indices_backward %g, %x, %ones, %ones, %zeros, %ones, %no, %i {fusecut.origin = "backward"} : !x, !x, !ints, !ints, !ints, !ints, !torch.bool, !i -> !x
  return %d : !x
}
