// RUN: %opt --place-copies %s | %filecheck %s

!t = !torch.vtensor<[64,64],f32>

// Only the marked value leaves, and as soon as its storage is made.
// CHECK-LABEL: @forward
// CHECK: %[[S:.*]] = torch.aten.sin
// CHECK-NEXT: %[[A:.*]] = "fusecut.view"(%[[S]])
// CHECK-NEXT: %[[H:.*]] = "fusecut.offload"(%[[A]])
// CHECK: %[[B:.*]] = torch.aten.cos
// CHECK: %[[D:.*]] = "fusecut.arrived"(%[[H]], %[[A]])
// CHECK-NOT: fusecut.offload
// CHECK: return %{{.*}}, %[[D]], %[[B]]
func.func @forward(%x: !t {fusecut.layout = "device=cuda:0"}) -> (!t, !t, !t) attributes {fusecut.forward_outputs = 1 : i64, fusecut.saved_tensors = 2 : i64} {
  %a = torch.aten.sin %x {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %b = torch.aten.cos %a {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %c = torch.aten.exp %b {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  %v = "fusecut.view"(%a) {fusecut.layout = ["device=cuda:0"]} : (!t) -> !t
  return %c, %v, %b : !t, !t, !t
}

// CHECK-LABEL: @backward
// CHECK: %[[F:.*]] = "fusecut.fetch"(%arg0)
// CHECK-NEXT: %[[M:.*]] = torch.aten.mul.Tensor %arg2, %arg1
// CHECK-NEXT: %[[A:.*]] = "fusecut.arrived"(%[[F]], %arg0)
// CHECK-NEXT: torch.aten.mul.Tensor %[[M]], %[[A]]
func.func @backward(%a: !t {fusecut.layout = "device=cuda:0", fusecut.offloaded}, %b: !t {fusecut.layout = "device=cuda:0"}, %g: !t {fusecut.layout = "device=cuda:0", fusecut.role = "tangent"}) -> !t {
  %m = torch.aten.mul.Tensor %g, %b {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %d = torch.aten.mul.Tensor %m, %a {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  return %d : !t
}
