// RUN: %opt --choose-attention %s | %filecheck %s

!h = !torch.vtensor<[2,4,1024,64],bf16>

// `sin` stands for the library's ops, and `cos` for the steps.
// CHECK-LABEL: @under_a_mask_ours_skips_tiles
// CHECK-NOT: torch.aten.sin
// CHECK: %[[KEPT:.*]] = torch.aten.cos
// CHECK-NEXT: return %[[KEPT]]
func.func @under_a_mask_ours_skips_tiles(%q: !h {fusecut.layout = "device=cuda:0"}) -> !h {
  %no = torch.constant.bool false
  %masking = torch.constant.str "mask"
  %few = torch.constant.int 4
  %length = torch.constant.int 1024
  %size = torch.constant.int 64
  %sizes = torch.prim.ListConstruct %few, %few, %length, %length, %size : (!torch.int, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %l = torch.aten.sin %q {fusecut.layout = ["device=cuda:0"]} : !h -> !h
  %g = torch.aten.cos %q {fusecut.layout = ["device=cuda:0"]} : !h -> !h
  %o = torch.operator "torch.fusecut.either"(%l, %g, %sizes, %masking, %no) {fusecut.layout = ["device=cuda:0"]} : (!h, !h, !torch.list<int>, !torch.str, !torch.bool) -> !h
  return %o : !h
}

// CHECK-LABEL: @the_library_is_faster_without_one
// CHECK-NOT: torch.aten.cos
// CHECK: %[[KEPT:.*]] = torch.aten.sin
// CHECK-NEXT: return %[[KEPT]]
func.func @the_library_is_faster_without_one(%q: !h {fusecut.layout = "device=cuda:0"}) -> !h {
  %no = torch.constant.bool false
  %masking = torch.constant.str "causal"
  %few = torch.constant.int 4
  %length = torch.constant.int 1024
  %size = torch.constant.int 64
  %sizes = torch.prim.ListConstruct %few, %few, %length, %length, %size : (!torch.int, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %l = torch.aten.sin %q {fusecut.layout = ["device=cuda:0"]} : !h -> !h
  %g = torch.aten.cos %q {fusecut.layout = ["device=cuda:0"]} : !h -> !h
  %o = torch.operator "torch.fusecut.either"(%l, %g, %sizes, %masking, %no) {fusecut.layout = ["device=cuda:0"]} : (!h, !h, !torch.list<int>, !torch.str, !torch.bool) -> !h
  return %o : !h
}

// CHECK-LABEL: @ours_gains_in_backward
// CHECK-NOT: torch.aten.sin
// CHECK: %[[KEPT:.*]] = torch.aten.cos
// CHECK-NEXT: return %[[KEPT]]
func.func @ours_gains_in_backward(%q: !h {fusecut.layout = "device=cuda:0"}) -> !h {
  %yes = torch.constant.bool true
  %masking = torch.constant.str "causal"
  %few = torch.constant.int 4
  %length = torch.constant.int 1024
  %size = torch.constant.int 64
  %sizes = torch.prim.ListConstruct %few, %few, %length, %length, %size : (!torch.int, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %l = torch.aten.sin %q {fusecut.layout = ["device=cuda:0"]} : !h -> !h
  %g = torch.aten.cos %q {fusecut.layout = ["device=cuda:0"]} : !h -> !h
  %o = torch.operator "torch.fusecut.either"(%l, %g, %sizes, %masking, %yes) {fusecut.layout = ["device=cuda:0"]} : (!h, !h, !torch.list<int>, !torch.str, !torch.bool) -> !h
  return %o : !h
}
