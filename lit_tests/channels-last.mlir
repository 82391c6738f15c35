// RUN: %opt --channels-last %s | %filecheck %s

!t = !torch.vtensor<[8,8,3,3],bf16>
!ints = !torch.list<int>

// CHECK-LABEL: @on_a_gpu
// CHECK: %[[X:.*]] = torch.aten.clone %arg0{{.*}}strides=[72, 1, 24, 8]
// CHECK: %[[C:.*]] = torch.aten.convolution %[[X]], %[[X]]{{.*}}strides=[72, 1, 24, 8]
// CHECK: %[[R:.*]] = torch.aten.clone %[[C]]{{.*}}["device=cuda:0"]
// CHECK: return %[[R]]
func.func @on_a_gpu(%x: !t {fusecut.layout = "device=cuda:0"}) -> !t {
  %none = torch.constant.none
  %no = torch.constant.bool false
  %one = torch.constant.int 1
  %ones = torch.prim.ListConstruct %one, %one : (!torch.int, !torch.int) -> !ints
  %c = torch.aten.convolution %x, %x, %none, %ones, %ones, %ones, %no, %ones, %one {fusecut.layout = ["device=cuda:0"]} : !t, !t, !torch.none, !ints, !ints, !ints, !torch.bool, !ints, !torch.int -> !t
  return %c : !t
}

// CHECK-LABEL: @not_on_the_cpu
// CHECK-NOT: clone
// CHECK: torch.aten.convolution %arg0, %arg0
// CHECK-NOT: clone
func.func @not_on_the_cpu(%x: !t) -> !t {
  %none = torch.constant.none
  %no = torch.constant.bool false
  %one = torch.constant.int 1
  %ones = torch.prim.ListConstruct %one, %one : (!torch.int, !torch.int) -> !ints
  %c = torch.aten.convolution %x, %x, %none, %ones, %ones, %ones, %no, %ones, %one : !t, !t, !torch.none, !ints, !ints, !ints, !torch.bool, !ints, !torch.int -> !t
  return %c : !t
}
