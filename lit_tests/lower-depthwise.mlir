// RUN: %opt --lower-depthwise %s | %filecheck %s

!image = !torch.vtensor<[2,8,6,6],bf16>
!halved = !torch.vtensor<[2,8,3,3],bf16>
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

// CHECK-LABEL: @not_with_a_stride
// CHECK: torch.aten.convolution %arg0, %arg1
func.func @not_with_a_stride(%x: !image {fusecut.layout = "strides=[288, 1, 48, 8]; device=cuda:0"}, %w: !filter {fusecut.layout = "device=cuda:0"}) -> !halved {
  %no = torch.constant.bool false
  %none = torch.constant.none
  %one = torch.constant.int 1
  %two = torch.constant.int 2
  %eight = torch.constant.int 8
  %ones = torch.prim.ListConstruct %one, %one : (!torch.int, !torch.int) -> !ints
  %twos = torch.prim.ListConstruct %two, %two : (!torch.int, !torch.int) -> !ints
  %y = torch.aten.convolution %x, %w, %none, %twos, %ones, %ones, %no, %ones, %eight {fusecut.layout = ["strides=[72, 1, 24, 8]; device=cuda:0"]} : !image, !filter, !torch.none, !ints, !ints, !ints, !torch.bool, !ints, !torch.int -> !halved
  return %y : !halved
}
