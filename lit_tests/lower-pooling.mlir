// RUN: %opt --lower-pooling %s | %filecheck %s

!x = !torch.vtensor<[1,8,8],f32>
!y = !torch.vtensor<[1,4,4],f32>
!i = !torch.vtensor<[1,4,4],si64>
!ints = !torch.list<int>

// CHECK-LABEL: @pooling_and_its_gradient
// CHECK: "fusecut.max_pool"
// CHECK: "fusecut.max_pool_position"{{.*}}ui8>
// CHECK: "fusecut.max_pool_gradient"
// CHECK-NOT: max_pool2d
func.func @pooling_and_its_gradient(%x: !x, %g: !y) -> (!y, !x) {
  %no = torch.constant.bool false
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %two = torch.constant.int 2
  %zeros = torch.prim.ListConstruct %zero : (!torch.int) -> !ints
  %ones = torch.prim.ListConstruct %one : (!torch.int) -> !ints
  %twos = torch.prim.ListConstruct %two : (!torch.int) -> !ints
  %y, %i = torch.aten.max_pool2d_with_indices %x, %twos, %twos, %zeros, %ones, %no : !x, !ints, !ints, !ints, !ints, !torch.bool -> !y, !i
  %d = torch.aten.max_pool2d_with_indices_backward %g, %x, %twos, %twos, %zeros, %ones, %no, %i {fusecut.origin = "backward"} : !y, !x, !ints, !ints, !ints, !ints, !torch.bool, !i -> !x
  return %y, %d : !y, !x
}

// CHECK-LABEL: @not_if_the_caller_gets_the_indices
// CHECK-NOT: fusecut.max_pool
// CHECK: torch.aten.max_pool2d_with_indices
func.func @not_if_the_caller_gets_the_indices(%x: !x) -> (!y, !i) {
  %no = torch.constant.bool false
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %two = torch.constant.int 2
  %zeros = torch.prim.ListConstruct %zero : (!torch.int) -> !ints
  %ones = torch.prim.ListConstruct %one : (!torch.int) -> !ints
  %twos = torch.prim.ListConstruct %two : (!torch.int) -> !ints
  %y, %i = torch.aten.max_pool2d_with_indices %x, %twos, %twos, %zeros, %ones, %no : !x, !ints, !ints, !ints, !ints, !torch.bool -> !y, !i
  return %y, %i : !y, !i
}
