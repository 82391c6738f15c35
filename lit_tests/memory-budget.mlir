// RUN: %opt --pipeline --memory-budget 1MiB %s | %filecheck %s --check-prefix=AMPLE
// RUN: %opt --pipeline --memory-budget 112KiB %s | %filecheck %s --check-prefix=TIGHT
// RUN: not %opt --pipeline --memory-budget 1KiB %s 2>&1 | %filecheck %s --check-prefix=IMPOSSIBLE

// AMPLE: fusecut.saved_tensors = 7
// AMPLE-NOT: fusecut.recomputed

// TIGHT-LABEL: @backward
// TIGHT: "fusecut.matmul"{{.*}}fusecut.recomputed

// IMPOSSIBLE: error: a memory budget of 1024 bytes (1.00 KiB) cannot be met: the smallest possible one for this graph is

// Each tensor takes 16 KiB, and backward reads seven of forward's.
!t = !torch.vtensor<[64,64],f32>
func.func @joint(%x: !t, %g: !t {fusecut.role = "tangent"}) -> (!t, !t) attributes {fusecut.forward_outputs = 1} {
  %a = torch.aten.mm %x, %x : !t, !t -> !t
  %b = torch.aten.mm %a, %x : !t, !t -> !t
  %c = torch.aten.mm %b, %x : !t, !t -> !t
  %d = torch.aten.mm %c, %x : !t, !t -> !t
  %e = torch.aten.mm %d, %x : !t, !t -> !t
  %f = torch.aten.mm %e, %x : !t, !t -> !t
  %h = torch.aten.mm %f, %x : !t, !t -> !t
  %i = torch.aten.mm %h, %x : !t, !t -> !t
  %g0 = torch.aten.mm %g, %h {fusecut.origin = "backward"} : !t, !t -> !t
  %g1 = torch.aten.mm %g0, %f {fusecut.origin = "backward"} : !t, !t -> !t
  %g2 = torch.aten.mm %g1, %e {fusecut.origin = "backward"} : !t, !t -> !t
  %g3 = torch.aten.mm %g2, %d {fusecut.origin = "backward"} : !t, !t -> !t
  %g4 = torch.aten.mm %g3, %c {fusecut.origin = "backward"} : !t, !t -> !t
  %g5 = torch.aten.mm %g4, %b {fusecut.origin = "backward"} : !t, !t -> !t
  %g6 = torch.aten.mm %g5, %a {fusecut.origin = "backward"} : !t, !t -> !t
  return %i, %g6 : !t, !t
}
