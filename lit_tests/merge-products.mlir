// RUN: %opt --merge-products %s | %filecheck %s

!t = !torch.vtensor<[256,256],bf16>

// CHECK-LABEL: @a_shared_input
// CHECK: %[[W:.*]] = torch.aten.cat {{.*}}[256,768]
// CHECK-NEXT: torch.aten.mm %{{.*}}, %[[W]]
// CHECK-NOT: torch.aten.mm
// CHECK: return
func.func @a_shared_input(%x: !t {fusecut.layout = "device=cuda:0"}, %a: !t {fusecut.layout = "device=cuda:0"}, %b: !t {fusecut.layout = "device=cuda:0"}, %c: !t {fusecut.layout = "device=cuda:0"}) -> !t {
  %q = torch.aten.mm %x, %a {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %k = torch.aten.mm %x, %b {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %v = torch.aten.mm %x, %c {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %p = torch.aten.mul.Tensor %q, %k {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %r = torch.aten.mul.Tensor %p, %v {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  return %r : !t
}

// CHECK-LABEL: @not_if_each_needs_the_last
// CHECK-NOT: torch.aten.cat
// CHECK: return
func.func @not_if_each_needs_the_last(%x: !t {fusecut.layout = "device=cuda:0"}, %a: !t {fusecut.layout = "device=cuda:0"}) -> !t {
  %q = torch.aten.mm %x, %a {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %k = torch.aten.mm %x, %q {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %v = torch.aten.mm %x, %k {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
  %r = torch.aten.sin %v {fusecut.layout = ["device=cuda:0"]} : !t -> !t
  return %r : !t
}
