// RUN: %opt --form-matmuls --tile %s | %filecheck %s

!logits = !torch.vtensor<[8192,24576],bf16>
!weight = !torch.vtensor<[24576,512],bf16>
!narrow = !torch.vtensor<[8192,512],bf16>

// Only the first of the two gradients is needed by matmuls alone.
// CHECK-LABEL: @backward
// CHECK: torch.aten.exp {{.*}}[8192,12288]
// CHECK: "fusecut.matmul"{{.*}}[8192,512]
// CHECK: torch.aten.exp {{.*}}[8192,12288]
// CHECK: "fusecut.matmul"{{.*}}[8192,512]
// CHECK: torch.aten.add.Tensor {{.*}}[8192,512],f32
// CHECK: torch.aten.sin {{.*}}[8192,24576]
// CHECK-NEXT: "fusecut.matmul"
func.func @backward(%l: !logits {fusecut.layout = "device=cuda:0"}, %w: !weight {fusecut.layout = "device=cuda:0"}) -> (!narrow, !narrow, !logits) {
  %g = torch.aten.exp %l {fusecut.layout = ["device=cuda:0"]} : !logits -> !logits
  %x = torch.aten.mm %g, %w {fusecut.layout = ["device=cuda:0"]} : !logits, !weight -> !narrow
  %h = torch.aten.sin %l {fusecut.layout = ["device=cuda:0"]} : !logits -> !logits
  %y = torch.aten.mm %h, %w {fusecut.layout = ["device=cuda:0"]} : !logits, !weight -> !narrow
  return %x, %y, %h : !narrow, !narrow, !logits
}
