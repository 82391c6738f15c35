// RUN: not %opt --thread-rng --split-input-file %s 2>&1 | %filecheck %s

func.func @f() {
  // CHECK: error: 'fusecut.invoke' needs the attribute 'fusecut.callee'
  "fusecut.invoke"() : () -> ()
  return
}

// -----

func.func @f() {
  // CHECK: error: 'fusecut.invoke' calls @g, which is not in the module
  "fusecut.invoke"() {fusecut.callee = @g} : () -> ()
  return
}

// -----

func.func @f(%test: !torch.bool) {
  // CHECK: error: 'fusecut.cond' needs one operand for each argument of @f
  "fusecut.cond"(%test) {fusecut.then = @f, fusecut.otherwise = @f} : (!torch.bool) -> ()
  return
}

// -----

func.func @f() {
  // CHECK: error: 'fusecut.while' needs 1 result(s) from @f
  "fusecut.while"() {fusecut.condition = @f, fusecut.step = @f} : () -> ()
  return
}

// -----

// CHECK: error: @f calls itself
func.func @f() {
  "fusecut.invoke"() {fusecut.callee = @f} : () -> ()
  return
}

// -----

func.func @f(%n: !torch.int) {
  // CHECK: error: 'fusecut.journaled' needs a 'name', and a '!fusecut.journal' and a counter as its last operands
  "fusecut.journaled"(%n, %n) {name = "torch.aten.poisson"} : (!torch.int, !torch.int) -> ()
  return
}

// -----

func.func @f(%n: !torch.int) {
  // CHECK: error: 'fusecut.reserve' must give a '!fusecut.rng'
  %r = "fusecut.reserve"(%n) : (!torch.int) -> !torch.int
  return
}
