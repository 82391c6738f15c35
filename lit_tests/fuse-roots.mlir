// RUN: %opt --form-matmuls --fuse %s | %filecheck %s

!x = !torch.vtensor<[16384,768],bf16>
!w = !torch.vtensor<[768,3072],bf16>
!y = !torch.vtensor<[16384,3072],bf16>
!layer = !torch.vtensor<[2048,512],bf16>
!thin = !torch.vtensor<[16,512],bf16>

// CHECK-LABEL: @an_epilogue
// CHECK: "fusecut.group"
// CHECK: "fusecut.matmul"
// CHECK-NEXT: torch.aten.relu
// CHECK-NEXT: fusecut.yield
func.func @an_epilogue(%x: !x {fusecut.layout = "device=cuda:0"}, %w: !w {fusecut.layout = "device=cuda:0"}) -> !y {
  %h = torch.aten.mm %x, %w {fusecut.layout = ["device=cuda:0"]} : !x, !w -> !y
  %y = torch.aten.relu %h {fusecut.layout = ["device=cuda:0"]} : !y -> !y
  return %y : !y
}

// CHECK-LABEL: @not_with_misaligned_rows
// CHECK-NOT: fusecut.group
// CHECK: "fusecut.matmul"
// CHECK-NEXT: "fusecut.group"
func.func @not_with_misaligned_rows(%x: !x {fusecut.layout = "strides=[771, 1]; device=cuda:0"}, %w: !w {fusecut.layout = "device=cuda:0"}) -> !y {
  %h = torch.aten.mm %x, %w {fusecut.layout = ["device=cuda:0"]} : !x, !w -> !y
  %y = torch.aten.relu %h {fusecut.layout = ["device=cuda:0"]} : !y -> !y
  return %y : !y
}

// CHECK-LABEL: @a_sum_that_spares_the_host_a_call
// CHECK: "fusecut.group"
// CHECK-COUNT-2: "fusecut.matmul"
// CHECK-NEXT: fusecut.yield
func.func @a_sum_that_spares_the_host_a_call(%x: !torch.vtensor<[?,2048],bf16> {fusecut.layout = "sizes=[s0_6600, 2048]; device=cuda:0"}, %t: !torch.vtensor<[?,16],bf16> {fusecut.layout = "sizes=[s0_6600, 16]; device=cuda:0"}, %w: !layer {fusecut.layout = "device=cuda:0"}, %b: !thin {fusecut.layout = "device=cuda:0"}) -> !torch.vtensor<[?,512],bf16> {
  %one = torch.constant.int 1
  %z = torch.aten.mm %t, %b {fusecut.layout = ["sizes=[s0_6600, 512]; device=cuda:0"]} : !torch.vtensor<[?,16],bf16>, !thin -> !torch.vtensor<[?,512],bf16>
  %y = torch.aten.addmm %z, %x, %w, %one, %one {fusecut.layout = ["sizes=[s0_6600, 512]; device=cuda:0"]} : !torch.vtensor<[?,512],bf16>, !torch.vtensor<[?,2048],bf16>, !layer, !torch.int, !torch.int -> !torch.vtensor<[?,512],bf16>
  return %y : !torch.vtensor<[?,512],bf16>
}

// CHECK-LABEL: @not_with_fixed_sizes
// CHECK-NOT: fusecut.group
// CHECK: return
func.func @not_with_fixed_sizes(%x: !torch.vtensor<[6600,2048],bf16> {fusecut.layout = "device=cuda:0"}, %t: !torch.vtensor<[6600,16],bf16> {fusecut.layout = "device=cuda:0"}, %w: !layer {fusecut.layout = "device=cuda:0"}, %b: !thin {fusecut.layout = "device=cuda:0"}) -> !torch.vtensor<[6600,512],bf16> {
  %one = torch.constant.int 1
  %z = torch.aten.mm %t, %b {fusecut.layout = ["device=cuda:0"]} : !torch.vtensor<[6600,16],bf16>, !thin -> !torch.vtensor<[6600,512],bf16>
  %y = torch.aten.addmm %z, %x, %w, %one, %one {fusecut.layout = ["device=cuda:0"]} : !torch.vtensor<[6600,512],bf16>, !torch.vtensor<[6600,2048],bf16>, !layer, !torch.int, !torch.int -> !torch.vtensor<[6600,512],bf16>
  return %y : !torch.vtensor<[6600,512],bf16>
}
