// RUN: %opt --min-cut --split-input-file %s | %filecheck %s

// A pointwise op is recomputed from the input.
// CHECK-LABEL: @forward
// CHECK: return %{{.*}}, %arg0 :
// CHECK-LABEL: @backward
// CHECK-NEXT: torch.aten.sin %arg0 {fusecut.recomputed = true}
!t = !torch.vtensor<[64,64],f32>
func.func @joint(%x: !t, %g: !t {fusecut.role = "tangent"}) -> (!t, !t) attributes {fusecut.forward_outputs = 1} {
  %a = torch.aten.sin %x : !t -> !t
  %b = torch.aten.sin %a : !t -> !t
  %d = torch.aten.mul.Tensor %g, %a {fusecut.origin = "backward"} : !t, !t -> !t
  return %b, %d : !t, !t
}

// -----

// A library call is not.
// CHECK-LABEL: @forward
// CHECK-NEXT: %[[A:.*]] = torch.aten.mm
// CHECK: return %{{.*}}, %[[A]] :
// CHECK-LABEL: @backward
// CHECK-SAME: the result of a library call
// CHECK-NEXT: torch.aten.mul.Tensor
!t = !torch.vtensor<[64,64],f32>
func.func @joint(%x: !t, %g: !t {fusecut.role = "tangent"}) -> (!t, !t) attributes {fusecut.forward_outputs = 1} {
  %a = torch.aten.mm %x, %x : !t, !t -> !t
  %b = torch.aten.sin %a : !t -> !t
  %d = torch.aten.mul.Tensor %g, %a {fusecut.origin = "backward"} : !t, !t -> !t
  return %b, %d : !t, !t
}

// -----

// Unless a checkpoint says so.
// CHECK-LABEL: @forward
// CHECK: return %{{.*}}, %arg0 :
// CHECK-LABEL: @backward
// CHECK-NEXT: torch.aten.mm %arg0, %arg0 {fusecut.recomputed = true}
!t = !torch.vtensor<[64,64],f32>
func.func @joint(%x: !t, %g: !t {fusecut.role = "tangent"}) -> (!t, !t) attributes {fusecut.forward_outputs = 1} {
  %a = torch.aten.mm %x, %x {fusecut.policy = "must_recompute", fusecut.checkpoint = 0} : !t, !t -> !t
  %b = torch.aten.sin %a : !t -> !t
  %d = torch.aten.mul.Tensor %g, %a {fusecut.origin = "backward"} : !t, !t -> !t
  return %b, %d : !t, !t
}

// -----

// A checkpoint can also save a pointwise op.
// CHECK-LABEL: @forward
// CHECK-LABEL: @backward
// CHECK-SAME: the checkpoint policy saves it
// CHECK-NEXT: torch.aten.mul.Tensor
!t = !torch.vtensor<[64,64],f32>
func.func @joint(%x: !t, %g: !t {fusecut.role = "tangent"}) -> (!t, !t) attributes {fusecut.forward_outputs = 1} {
  %a = torch.aten.sin %x {fusecut.policy = "must_save", fusecut.checkpoint = 0} : !t -> !t
  %b = torch.aten.sin %a : !t -> !t
  %d = torch.aten.mul.Tensor %g, %a {fusecut.origin = "backward"} : !t, !t -> !t
  return %b, %d : !t, !t
}

// -----

// No checkpoint makes a random op run twice.
// CHECK-LABEL: @forward
// CHECK-LABEL: @backward
// CHECK-SAME: would draw other numbers
// CHECK-NEXT: torch.aten.mul.Tensor
!t = !torch.vtensor<[64,64],f32>
func.func @joint(%x: !t, %g: !t {fusecut.role = "tangent"}) -> (!t, !t) attributes {fusecut.forward_outputs = 1} {
  %none = torch.constant.none
  %a = torch.aten.bernoulli %x, %none {fusecut.policy = "must_recompute", fusecut.checkpoint = 0} : !t, !torch.none -> !t
  %b = torch.aten.sin %a : !t -> !t
  %d = torch.aten.mul.Tensor %g, %a {fusecut.origin = "backward"} : !t, !t -> !t
  return %b, %d : !t, !t
}

// -----

// A draw is replayed from its state.
// CHECK-LABEL: @forward
// CHECK-LABEL: @backward
// CHECK-SAME: %arg0: !fusecut.rng
// CHECK-NEXT: %[[COUNTER:.*]] = "fusecut.counter"
// CHECK-NEXT: "fusecut.draw"(%arg0, %[[COUNTER]])
!t = !torch.vtensor<[64,64],f32>
func.func @joint(%x: !t, %g: !t {fusecut.role = "tangent"}) -> (!t, !t) attributes {fusecut.forward_outputs = 1} {
  %state = "fusecut.rng_state"() : () -> !fusecut.rng
  %counter = "fusecut.counter"() {fusecut.value = 0} : () -> !torch.int
  %a = "fusecut.draw"(%state, %counter) {fusecut.distribution = "uniform"} : (!fusecut.rng, !torch.int) -> !t
  %b = torch.aten.sin %a : !t -> !t
  %d = torch.aten.mul.Tensor %g, %a {fusecut.origin = "backward"} : !t, !t -> !t
  return %b, %d : !t, !t
}

// -----

// An op without a fact is saved.
// CHECK-LABEL: @forward
// CHECK-LABEL: @backward
// CHECK-SAME: nothing is known about its op
// CHECK-NEXT: torch.aten.mul.Tensor
!t = !torch.vtensor<[64,64],f32>
func.func @joint(%x: !t, %g: !t {fusecut.role = "tangent"}) -> (!t, !t) attributes {fusecut.forward_outputs = 1} {
  %a = torch.operator "torch.aten.linalg_matrix_exp"(%x) : (!t) -> !t
  %b = torch.aten.sin %a : !t -> !t
  %d = torch.aten.mul.Tensor %g, %a {fusecut.origin = "backward"} : !t, !t -> !t
  return %b, %d : !t, !t
}

// -----

// A view is made again from its storage.
// CHECK-LABEL: @forward
// CHECK-NEXT: %[[A:.*]] = torch.aten.mm
// CHECK: return %{{.*}}, %[[A]] :
// CHECK-LABEL: @backward
// CHECK-NEXT: torch.aten.t %arg0
!t = !torch.vtensor<[64,64],f32>
func.func @joint(%x: !t, %g: !t {fusecut.role = "tangent"}) -> (!t, !t) attributes {fusecut.forward_outputs = 1} {
  %a = torch.aten.mm %x, %x : !t, !t -> !t
  %t = torch.aten.t %a {fusecut.layout = ["strides=[1, 64]"]} : !t -> !t
  %b = torch.aten.sin %a : !t -> !t
  %d = torch.aten.mul.Tensor %g, %t {fusecut.origin = "backward"} : !t, !t -> !t
  return %b, %d : !t, !t
}

// -----

// An input that forward overwrites is copied first.
// CHECK-LABEL: @forward
// CHECK: %[[COPY:.*]] = torch.aten.clone %arg0
// CHECK: fusecut.write_back
// CHECK: return %{{.*}}, %[[COPY]] :
// CHECK-LABEL: @backward
// CHECK-SAME: a copy of an input that forward overwrites
!t = !torch.vtensor<[64,64],f32>
func.func @joint(%x: !t, %g: !t {fusecut.role = "tangent"}) -> (!t, !t) attributes {fusecut.forward_outputs = 1} {
  %a = torch.aten.sin %x : !t -> !t
  "fusecut.write_back"(%x, %a) : (!t, !t) -> ()
  %b = torch.aten.sin %a : !t -> !t
  %d = torch.aten.mul.Tensor %g, %x {fusecut.origin = "backward"} : !t, !t -> !t
  return %b, %d : !t, !t
}

// -----

// A mask is saved as bits.
// CHECK-LABEL: @forward
// CHECK: fusecut.pack_bits{{.*}}[512],ui8
// CHECK-LABEL: @backward
// CHECK-NEXT: "fusecut.unpack_bits"(%arg0)
!t = !torch.vtensor<[64,64],f32>
func.func @joint(%x: !t, %g: !t {fusecut.role = "tangent"}) -> (!t, !t) attributes {fusecut.forward_outputs = 1} {
  %none = torch.constant.none
  %zero = torch.constant.int 0
  %a = torch.aten.cumsum %x, %zero, %none : !t, !torch.int, !torch.none -> !t
  %b = torch.aten.neg %a : !t -> !t
  %m = torch.aten.gt.Scalar %a, %zero {fusecut.origin = "backward"} : !t, !torch.int -> !torch.vtensor<[64,64],i1>
  %d = torch.aten.mul.Tensor %g, %m {fusecut.origin = "backward"} : !t, !torch.vtensor<[64,64],i1> -> !t
  return %b, %d : !t, !t
}

// -----

// Not where its rows do not fill whole bytes.
// CHECK-LABEL: @forward
// CHECK-NOT: fusecut.pack_bits
// CHECK-LABEL: @backward
// CHECK-SAME: %arg0: !torch.vtensor<[64,63],i1>
!t = !torch.vtensor<[64,63],f32>
func.func @joint(%x: !t, %g: !t {fusecut.role = "tangent"}) -> (!t, !t) attributes {fusecut.forward_outputs = 1} {
  %none = torch.constant.none
  %zero = torch.constant.int 0
  %a = torch.aten.cumsum %x, %zero, %none : !t, !torch.int, !torch.none -> !t
  %b = torch.aten.neg %a : !t -> !t
  %m = torch.aten.gt.Scalar %a, %zero {fusecut.origin = "backward"} : !t, !torch.int -> !torch.vtensor<[64,63],i1>
  %d = torch.aten.mul.Tensor %g, %m {fusecut.origin = "backward"} : !t, !torch.vtensor<[64,63],i1> -> !t
  return %b, %d : !t, !t
}

// -----

// Backward is given each size symbol that it needs.
// CHECK-LABEL: @forward
// CHECK-NEXT: %[[SIZE:.*]] = "fusecut.size"() {fusecut.expr = "s0_64"}
// CHECK: return %{{.*}}, %arg0, %[[SIZE]] :
// CHECK-LABEL: @backward
// CHECK-SAME: %arg0: !torch.int {fusecut.size = "s0_64"}
!t = !torch.vtensor<[?],f32>
func.func @joint(%x: !t {fusecut.layout = "sizes=[s0_64]"}, %g: !t {fusecut.layout = "sizes=[s0_64]", fusecut.role = "tangent"}) -> (!t, !t) attributes {fusecut.forward_outputs = 1} {
  %a = torch.aten.sin %x {fusecut.layout = ["sizes=[s0_64]"]} : !t -> !t
  %d = torch.aten.mul.Tensor %g, %x {fusecut.layout = ["sizes=[s0_64]"], fusecut.origin = "backward"} : !t, !t -> !t
  return %a, %d : !t, !t
}

// -----

// Inference has nothing to cut.
// CHECK-LABEL: @forward
// CHECK-NEXT: torch.aten.sin
// CHECK-NOT: @backward
!t = !torch.vtensor<[64,64],f32>
func.func @forward(%x: !t) -> !t {
  %a = torch.aten.sin %x : !t -> !t
  return %a : !t
}
