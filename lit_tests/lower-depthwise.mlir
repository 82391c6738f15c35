// RUN: %opt --lower-depthwise %s | %filecheck %s

!image = !torch.vtensor<[2,8,6,6],bf16>
!small = !torch.vtensor<[2,8,2,2],bf16>
!filter = !torch.vtensor<[8,1,3,3],bf16>
!ints = !torch.list<int>

// CHECK-LABEL: @channels_last
// CHECK-NOT: torch.aten.convolution
// CHECK: torch.fusecut.depthwise{{.*}}-> !torch.vtensor<[2,6,6,8],bf16>
func.func @channels_last(%x: !image {fusecut.layout = "strides=[288, 1, 48, 8]; device=cuda:0"}, %w: !filter {fusecut.layout = "device=cuda:0"}) -> !image {
  %no = torch.constant.bool false
  %none = torch.constant.none
  %one = torch.constant.int 1
  %eight = torch.constant.int 8
  %ones = torch.prim.ListConstruct %one, %one : (!torch.int, !torch.int) -> !ints
  %y = torch.aten.convolution %x, %w, %none, %ones, %ones, %ones, %no, %ones, %eight {fusecut.layout = ["strides=[288, 1, 48, 8]; device=cuda:0"]} : !image, !filter, !torch.none, !ints, !ints, !ints, !torch.bool, !ints, !torch.int -> !image
  return %y : !image
}

// CHECK-LABEL: @not_with_a_stride_of_three
// CHECK: torch.aten.convolution %arg0, %arg1
func.func @not_with_a_stride_of_three(%x: !image {fusecut.layout = "strides=[288, 1, 48, 8]; device=cuda:0"}, %w: !filter {fusecut.layout = "device=cuda:0"}) -> !small {
  %no = torch.constant.bool false
  %none = torch.constant.none
  %one = torch.constant.int 1
  %three = torch.constant.int 3
  %eight = torch.constant.int 8
  %ones = torch.prim.ListConstruct %one, %one : (!torch.int, !torch.int) -> !ints
  %threes = torch.prim.ListConstruct %three, %three : (!torch.int, !torch.int) -> !ints
  %y = torch.aten.convolution %x, %w, %none, %threes, %ones, %ones, %no, %ones, %eight {fusecut.layout = ["strides=[32, 1, 16, 8]; device=cuda:0"]} : !image, !filter, !torch.none, !ints, !ints, !ints, !torch.bool, !ints, !torch.int -> !small
  return %y : !small
}
