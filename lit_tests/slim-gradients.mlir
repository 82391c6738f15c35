// RUN: %opt --slim-gradients %s | %filecheck %s

!t = !torch.vtensor<[8,8,3,3],f32>
!ints = !torch.list<int>
!bools = !torch.list<bool>

// CHECK-LABEL: @an_input_that_can_be_made_again
// CHECK: %[[X:.*]] = torch.aten.sin
// CHECK: %[[EMPTY:.*]] = torch.aten.empty_strided
// CHECK: convolution_backward"(%arg2, %[[EMPTY]],
// CHECK: convolution_backward"(%arg2, %[[X]],
func.func @an_input_that_can_be_made_again(%in: !t, %w: !t, %g: !t) -> (!t, !t) {
  %none = torch.constant.none
  %no = torch.constant.bool false
  %yes = torch.constant.bool true
  %one = torch.constant.int 1
  %ones = torch.prim.ListConstruct %one, %one : (!torch.int, !torch.int) -> !ints
  %mask = torch.prim.ListConstruct %yes, %yes, %no : (!torch.bool, !torch.bool, !torch.bool) -> !bools
  %x = torch.aten.sin %in : !t -> !t
  %d:3 = torch.operator "torch.aten.convolution_backward"(%g, %x, %w, %none, %ones, %ones, %ones, %no, %ones, %one, %mask) {fusecut.origin = "backward"} : (!t, !t, !t, !torch.none, !ints, !ints, !ints, !torch.bool, !ints, !torch.int, !bools) -> (!t, !t, !torch.any)
  %r = torch.aten.mul.Tensor %d#0, %in {fusecut.origin = "backward"} : !t, !t -> !t
  return %r, %d#1 : !t, !t
}

// CHECK-LABEL: @not_one_that_is_saved_anyway
// CHECK-NOT: empty_strided
// CHECK: convolution_backward
// CHECK-NOT: convolution_backward
func.func @not_one_that_is_saved_anyway(%in: !t, %w: !t, %g: !t) -> (!t, !t) {
  %none = torch.constant.none
  %no = torch.constant.bool false
  %yes = torch.constant.bool true
  %one = torch.constant.int 1
  %ones = torch.prim.ListConstruct %one, %one : (!torch.int, !torch.int) -> !ints
  %mask = torch.prim.ListConstruct %yes, %yes, %no : (!torch.bool, !torch.bool, !torch.bool) -> !bools
  %x = torch.aten.exp %in : !t -> !t
  %d:3 = torch.operator "torch.aten.convolution_backward"(%g, %x, %w, %none, %ones, %ones, %ones, %no, %ones, %one, %mask) {fusecut.origin = "backward"} : (!t, !t, !t, !torch.none, !ints, !ints, !ints, !torch.bool, !ints, !torch.int, !bools) -> (!t, !t, !torch.any)
  %r = torch.aten.mul.Tensor %d#0, %x {fusecut.origin = "backward"} : !t, !t -> !t
  return %r, %d#1 : !t, !t
}

// CHECK-LABEL: @a_frozen_weight
// CHECK: %[[EMPTY:.*]] = torch.aten.empty_strided
// CHECK: convolution_backward"(%arg2, %[[EMPTY]],
// CHECK-NOT: convolution_backward
func.func @a_frozen_weight(%in: !t, %w: !t, %g: !t) -> (!t, !torch.any) {
  %none = torch.constant.none
  %no = torch.constant.bool false
  %yes = torch.constant.bool true
  %one = torch.constant.int 1
  %ones = torch.prim.ListConstruct %one, %one : (!torch.int, !torch.int) -> !ints
  %mask = torch.prim.ListConstruct %yes, %no, %no : (!torch.bool, !torch.bool, !torch.bool) -> !bools
  %x = torch.aten.exp %in : !t -> !t
  %d:3 = torch.operator "torch.aten.convolution_backward"(%g, %x, %w, %none, %ones, %ones, %ones, %no, %ones, %one, %mask) {fusecut.origin = "backward"} : (!t, !t, !t, !torch.none, !ints, !ints, !ints, !torch.bool, !ints, !torch.int, !bools) -> (!t, !torch.any, !torch.any)
  %r = torch.aten.mul.Tensor %d#0, %x {fusecut.origin = "backward"} : !t, !t -> !t
  return %r, %d#1 : !t, !torch.any
}
