// RUN: %opt --form-matmuls --fuse %s | %filecheck %s

!x = !torch.vtensor<[16384,768],bf16>
!w = !torch.vtensor<[768,3072],bf16>
!y = !torch.vtensor<[16384,3072],bf16>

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
