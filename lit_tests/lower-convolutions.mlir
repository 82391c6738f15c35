// RUN: %opt --lower-convolutions %s | %filecheck %s

!image = !torch.vtensor<[2,3,16],bf16>
!filter = !torch.vtensor<[8,3,4],bf16>
!patches = !torch.vtensor<[2,8,4],bf16>
!windows = !torch.vtensor<[2,8,7],bf16>
!ints = !torch.list<int>

// CHECK-LABEL: @patches
// CHECK-NOT: torch.aten.convolution
// CHECK: "fusecut.matmul"{{.*}}-> !torch.vtensor<[8,8],bf16>
// CHECK-NOT: torch.aten.convolution
// CHECK: return
func.func @patches(%x: !image {fusecut.layout = "device=cuda:0"}, %w: !filter {fusecut.layout = "device=cuda:0"}) -> !patches {
  %no = torch.constant.bool false
  %none = torch.constant.none
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %four = torch.constant.int 4
  %zeros = torch.prim.ListConstruct %zero : (!torch.int) -> !ints
  %ones = torch.prim.ListConstruct %one : (!torch.int) -> !ints
  %stride = torch.prim.ListConstruct %four : (!torch.int) -> !ints
  %y = torch.aten.convolution %x, %w, %none, %stride, %zeros, %ones, %no, %zeros, %one {fusecut.layout = ["device=cuda:0"]} : !image, !filter, !torch.none, !ints, !ints, !ints, !torch.bool, !ints, !torch.int -> !patches
  return %y : !patches
}

// CHECK-LABEL: @not_windows_that_overlap
// CHECK: torch.aten.convolution %arg0, %arg1
func.func @not_windows_that_overlap(%x: !image {fusecut.layout = "device=cuda:0"}, %w: !filter {fusecut.layout = "device=cuda:0"}) -> !windows {
  %no = torch.constant.bool false
  %none = torch.constant.none
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %two = torch.constant.int 2
  %zeros = torch.prim.ListConstruct %zero : (!torch.int) -> !ints
  %ones = torch.prim.ListConstruct %one : (!torch.int) -> !ints
  %stride = torch.prim.ListConstruct %two : (!torch.int) -> !ints
  %y = torch.aten.convolution %x, %w, %none, %stride, %zeros, %ones, %no, %zeros, %one {fusecut.layout = ["device=cuda:0"]} : !image, !filter, !torch.none, !ints, !ints, !ints, !torch.bool, !ints, !torch.int -> !windows
  return %y : !windows
}
