// RUN: not %opt --min-cut --split-input-file %s 2>&1 | %filecheck %s

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.group' needs one block argument of the same type for each operand
  %r = "fusecut.group"(%x) ({
  ^bb0(%in: !torch.int):
    "fusecut.yield"(%x) : (!t) -> ()
  }) : (!t) -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.group' must yield one value of the same type for each result
  %r = "fusecut.group"(%x) ({
  ^bb0(%in: !t):
    "fusecut.yield"() : () -> ()
  }) : (!t) -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.group' uses a tensor that is not one of its operands
  %r = "fusecut.group"(%x) ({
  ^bb0(%in: !t):
    %a = torch.aten.sin %x : !t -> !t
    "fusecut.yield"(%a) : (!t) -> ()
  }) : (!t) -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.group' cannot hold 'torch.aten.mm': it has an effect, or no kernel is known for it
  %r = "fusecut.group"(%x) ({
  ^bb0(%in: !t):
    %a = torch.aten.mm %in, %in : !t, !t -> !t
    "fusecut.yield"(%a) : (!t) -> ()
  }) : (!t) -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.group' cannot hold 'torch.operator': a draw without a state is an effect
  %r = "fusecut.group"(%x) ({
  ^bb0(%in: !t):
    %a = torch.operator "torch.aten.rand"() : () -> !t
    "fusecut.yield"(%a) : (!t) -> ()
  }) : (!t) -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.group' must end in 'fusecut.yield'
  %r = "fusecut.group"(%x) ({
  ^bb0(%in: !t):
    %a = torch.aten.sin %in : !t -> !t
  }) : (!t) -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.group' needs one block
  "fusecut.group"() ({}) : () -> ()
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f() {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.yield' must end a 'fusecut.group'
  "fusecut.yield"() : () -> ()
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.size' needs the attribute 'fusecut.expr'
  %r = "fusecut.size"() : () -> !torch.int
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.constant' needs the attribute 'fusecut.object'
  %r = "fusecut.constant"() : () -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.call' needs the attribute 'fusecut.name'
  %r = "fusecut.call"() {fusecut.object = 0} : () -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.call' needs an operand's position, or -1, for each result
  %r = "fusecut.call"(%x) {fusecut.object = 0, fusecut.name = "f", fusecut.updates = array<i64: 1>} : (!t) -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.view' takes 1 operand(s)
  %r = "fusecut.view"(%x, %x) : (!t, !t) -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.pack_bits' has 1 result(s)
  "fusecut.pack_bits"(%x) : (!t) -> ()
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.update' needs the attribute 'fusecut.op'
  %r = "fusecut.update"(%x) : (!t) -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.clone' must have the type of its first operand
  %r = "fusecut.clone"(%x) : (!t) -> !torch.vtensor<[4],f32>
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  %a = torch.aten.sin %x : !t -> !t
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.write_back' must write an argument of the function
  "fusecut.write_back"(%a, %x) : (!t, !t) -> ()
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.rng_state' must give a '!fusecut.rng'
  %r = "fusecut.rng_state"() : () -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.counter' needs the attribute 'fusecut.value'
  %r = "fusecut.counter"() : () -> !torch.int
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'fusecut.draw' needs a '!fusecut.rng' state and a counter
  %r = "fusecut.draw"(%x, %x) {fusecut.distribution = "uniform"} : (!t, !t) -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'torch.operator': PyTorch has no op torch.aten.missing
  %r = torch.operator "torch.aten.missing"(%x) : (!t) -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'torch.operator': 2 operands do not fit aten::sin
  %r = torch.operator "torch.aten.sin"(%x, %x) : (!t, !t) -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'torch.aten.sin': !torch.vtensor<[?],f32> needs its sizes in 'fusecut.layout'
  %r = torch.aten.sin %x : !t -> !torch.vtensor<[?],f32>
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'torch.aten.sin': !torch.vtensor has no rank
  %r = torch.aten.sin %x : !t -> !torch.vtensor
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'torch.aten.sin': 'fusecut.layout' needs a list with one entry for each result
  %r = torch.aten.sin %x {fusecut.layout = ""} : !t -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'torch.aten.sin': unknown layout field 'steps'
  %r = torch.aten.sin %x {fusecut.layout = ["steps=[1]"]} : !t -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: 'torch.aten.sin': 2 strides for 1 sizes
  %r = torch.aten.sin %x {fusecut.layout = ["strides=[1, 1]"]} : !t -> !t
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @f(%x: !t) {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: use of undeclared SSA value name
  %r = torch.aten.sin %y : !t -> !t
  return
}

// -----

// CHECK: verifier.mlir:[[# @LINE + 1]]: error: expected a function with one block
func.func private @f()

// -----

// CHECK: verifier.mlir: error: @joint needs 'fusecut.forward_outputs'
func.func @joint() {
  return
}

// -----

!t = !torch.vtensor<[8],f32>
func.func @joint(%g: !t {fusecut.role = "tangent"}) -> !t attributes {fusecut.forward_outputs = 1} {
  // CHECK: verifier.mlir:[[# @LINE + 1]]: error: forward needs 'aten.sin.default', which needs a tangent
  %a = torch.aten.sin %g : !t -> !t
  return %a : !t
}
