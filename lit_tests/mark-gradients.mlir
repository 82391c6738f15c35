// RUN: %opt --form-matmuls --mark-gradients %s | %filecheck %s

!t = !torch.vtensor<[512,512],f32>

// CHECK-LABEL: @backward
// CHECK-NEXT: torch.constant.none
// CHECK-NEXT: "fusecut.matmul"(%arg0, %arg1, %none) {fusecut.gradients = array<i64: 4, 1>}
// CHECK-NOT: fusecut.gradients
// CHECK: return
func.func @backward(%g: !t, %x: !t) -> (!t, !t, !t, !t) {
  %alone = torch.aten.mm %g, %x : !t, !t -> !t
  %read = torch.aten.mm %x, %g : !t, !t -> !t
  %other = torch.aten.sin %read : !t -> !t
  %twice = torch.aten.mm %g, %g : !t, !t -> !t
  return %other, %alone, %twice, %twice : !t, !t, !t, !t
}
