// RUN: %opt --form-matmuls --copy-out-columns %s | %filecheck %s

!x = !torch.vtensor<[4096,512],bf16>
!w = !torch.vtensor<[512,1024],bf16>
!y = !torch.vtensor<[4096,1024],bf16>
!most = !torch.vtensor<[4096,768],bf16>
!few = !torch.vtensor<[4096,256],bf16>
!square = !torch.vtensor<[256,256],bf16>
!tall = !torch.vtensor<[768,256],bf16>

// CHECK-LABEL: @a_call_reads_a_few_columns
// CHECK: %[[C:.*]] = torch.aten.clone {{.*}}[4096,256]
// CHECK-NEXT: %[[V:.*]] = "fusecut.view"(%[[C]])
// CHECK: "fusecut.matmul"(%[[V]], %arg2
func.func @a_call_reads_a_few_columns(%x: !x {fusecut.layout = "device=cuda:0"}, %w: !w {fusecut.layout = "device=cuda:0"}, %z: !square {fusecut.layout = "device=cuda:0"}) -> (!most, !few) {
  %y = torch.aten.mm %x, %w {fusecut.layout = ["device=cuda:0"]} : !x, !w -> !y
  %q = "fusecut.view"(%y) {fusecut.layout = ["strides=[1024,1]; device=cuda:0"]} : (!y) -> !most
  %v = "fusecut.view"(%y) {fusecut.layout = ["strides=[1024,1]; offset=768; device=cuda:0"]} : (!y) -> !few
  %r = torch.aten.neg %q {fusecut.layout = ["device=cuda:0"]} : !most -> !most
  %s = torch.aten.mm %v, %z {fusecut.layout = ["device=cuda:0"]} : !few, !square -> !few
  return %r, %s : !most, !few
}

// CHECK-LABEL: @not_most_of_them
// CHECK-NOT: torch.aten.clone
// CHECK: return
func.func @not_most_of_them(%x: !x {fusecut.layout = "device=cuda:0"}, %w: !w {fusecut.layout = "device=cuda:0"}, %z: !tall {fusecut.layout = "device=cuda:0"}) -> (!few, !few) {
  %y = torch.aten.mm %x, %w {fusecut.layout = ["device=cuda:0"]} : !x, !w -> !y
  %q = "fusecut.view"(%y) {fusecut.layout = ["strides=[1024,1]; device=cuda:0"]} : (!y) -> !most
  %v = "fusecut.view"(%y) {fusecut.layout = ["strides=[1024,1]; offset=768; device=cuda:0"]} : (!y) -> !few
  %r = torch.aten.neg %v {fusecut.layout = ["device=cuda:0"]} : !few -> !few
  %s = torch.aten.mm %q, %z {fusecut.layout = ["device=cuda:0"]} : !most, !tall -> !few
  return %r, %s : !few, !few
}
