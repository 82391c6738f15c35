// RUN: %opt --split-input-file --thread-rng %s | %filecheck %s

!t = !torch.vtensor<[8],f32>
!b = !torch.vtensor<[],i1>
!n = !torch.none
!i = !torch.int

// The state goes down through a branch and a region. Both branches take it, though only one draws.
// CHECK-LABEL: @forward
// CHECK: %[[STATE:.*]] = "fusecut.rng_state"
// CHECK: unrealized_conversion_cast %arg0, %arg1, %{{.*}}, %[[STATE]] :
// CHECK-NEXT: "fusecut.cond"
// CHECK-SAME: fusecut.repeatable
func.func @forward(%test: !b, %x: !t) -> !t {
  %path = "fusecut.counter"() {fusecut.value = 0} : () -> !i
  %operands = builtin.unrealized_conversion_cast %test, %x, %path : !b, !t, !i to tuple<!b, !t, !i>
  %r = "fusecut.cond"(%operands) {fusecut.then = @twice, fusecut.otherwise = @plain} : (tuple<!b, !t, !i>) -> !t
  return %r : !t
}

// CHECK-LABEL: func.func @twice
// CHECK-SAME: %arg2: !fusecut.rng) ->
// CHECK-NOT: fusecut.rng_state
// CHECK: %[[FIRST:.*]] = "fusecut.counter"(%arg1) {fusecut.value = 0
// CHECK-NEXT: unrealized_conversion_cast %[[FIRST]], %arg2 :
// CHECK: %[[SECOND:.*]] = "fusecut.counter"(%arg1) {fusecut.value = 1
// CHECK-NEXT: unrealized_conversion_cast %[[SECOND]], %arg2 :
func.func @twice(%x: !t, %path: !i) -> !t {
  %first = "fusecut.counter"(%path) {fusecut.value = 0} : (!i) -> !i
  %a = "fusecut.invoke"(%first) {fusecut.callee = @noise} : (!i) -> !t
  %second = "fusecut.counter"(%path) {fusecut.value = 1} : (!i) -> !i
  %b = "fusecut.invoke"(%second) {fusecut.callee = @noise} : (!i) -> !t
  %r = torch.aten.mul.Tensor %a, %b : !t, !t -> !t
  return %r : !t
}

// CHECK-LABEL: func.func @plain
// CHECK-SAME: %arg2: !fusecut.rng) ->
func.func @plain(%x: !t, %path: !i) -> !t {
  %r = torch.aten.neg %x : !t -> !t
  return %r : !t
}

// CHECK-LABEL: func.func @noise
// CHECK: %[[SCOPE:.*]] = "fusecut.counter"(%arg0)
// CHECK-NEXT: %[[COUNTER:.*]] = "fusecut.counter"(%[[SCOPE]])
// CHECK-NEXT: "fusecut.draw"(%arg1, %[[COUNTER]])
func.func @noise(%path: !i) -> !t {
  %n = torch.constant.none
  %eight = torch.constant.int 8
  %size = torch.prim.ListConstruct %eight : (!i) -> !torch.list<int>
  %scope = "fusecut.counter"(%path) {fusecut.value = 0} : (!i) -> !i
  %r = torch.aten.rand %size, %n, %n, %n, %n : !torch.list<int>, !n, !n, !n, !n -> !t
  return %r : !t
}

// -----

!t = !torch.vtensor<[8],f32>
!n = !torch.none

// With no path, each call would give the same numbers. The draw stays an effect, and so does the call.
// CHECK-LABEL: @calls_without_a_path
// CHECK-NEXT: "fusecut.invoke"() {fusecut.callee = @noise, fusecut.effect = true} :
// CHECK-NOT: fusecut.draw
// CHECK: torch.aten.rand
func.func @calls_without_a_path() -> !t {
  %r = "fusecut.invoke"() {fusecut.callee = @noise} : () -> !t
  return %r : !t
}

func.func @noise() -> !t {
  %n = torch.constant.none
  %eight = torch.constant.int 8
  %size = torch.prim.ListConstruct %eight : (!torch.int) -> !torch.list<int>
  %r = torch.aten.rand %size, %n, %n, %n, %n : !torch.list<int>, !n, !n, !n, !n -> !t
  return %r : !t
}

// -----

!t = !torch.vtensor<[8],f32>
!i = !torch.int

// Each iteration draws from a counter that holds its number.
// CHECK-LABEL: @loops
// CHECK: %[[STATE:.*]] = "fusecut.rng_state"
// CHECK: unrealized_conversion_cast {{.*}}, %[[STATE]] :
// CHECK-NEXT: "fusecut.while"
// CHECK: func.func @goes_on({{.*}}, %arg2: !fusecut.rng)
// CHECK: func.func @step({{.*}}, %arg2: !fusecut.rng)
// CHECK: %[[SCOPE:.*]] = "fusecut.counter"(%arg1, %arg0)
// CHECK-NEXT: %[[COUNTER:.*]] = "fusecut.counter"(%[[SCOPE]])
// CHECK-NEXT: "fusecut.draw"(%arg2, %[[COUNTER]])
func.func @loops(%start: !i) -> !i {
  %path = "fusecut.counter"() {fusecut.value = 0} : () -> !i
  %r = "fusecut.while"(%start, %path) {fusecut.condition = @goes_on, fusecut.step = @step} : (!i, !i) -> !i
  return %r : !i
}

func.func @goes_on(%iteration: !i, %path: !i) -> !i {
  return %iteration : !i
}

func.func @step(%iteration: !i, %path: !i) -> !i {
  %n = torch.constant.none
  %size = torch.prim.ListConstruct : () -> !torch.list<int>
  %scope = "fusecut.counter"(%path, %iteration) {fusecut.value = 1} : (!i, !i) -> !i
  %r = torch.aten.rand %size, %n, %n, %n, %n : !torch.list<int>, !torch.none, !torch.none, !torch.none, !torch.none -> !torch.vtensor<[],f32>
  %next = torch.aten.item %r : !torch.vtensor<[],f32> -> !i
  return %next : !i
}

// -----

!t = !torch.vtensor<[8],f32>

// A draw that stays in PyTorch gets a journal where there is a backward.
// CHECK-LABEL: @joint
// CHECK: %[[JOURNAL:.*]] = "fusecut.rng_state"() : () -> !fusecut.journal
// CHECK-NEXT: %[[COUNTER:.*]] = "fusecut.counter"()
// CHECK-NEXT: unrealized_conversion_cast %arg0, %{{.*}}, %[[JOURNAL]], %[[COUNTER]] :
// CHECK-NEXT: "fusecut.journaled"
// CHECK-SAME: name = "torch.aten.poisson"
func.func @joint(%x: !t) -> !t attributes {fusecut.forward_outputs = 1} {
  %n = torch.constant.none
  %r = torch.operator "torch.aten.poisson"(%x, %n) : (!t, !torch.none) -> !t
  return %r : !t
}

// -----

!t = !torch.vtensor<[8],f32>

// Told how eager's kernel draws, dropout reserves eager's offsets and becomes ops that fuse.
// CHECK-LABEL: @eager_dropout
// CHECK: %[[STATE:.*]] = "fusecut.reserve"(%int4) {fusecut.effect = true}
// CHECK-NEXT: %[[MASK:.*]] = "fusecut.draw"(%[[STATE]], %int512, %int4, {{.*}}"eager_mask"
// CHECK: torch.aten.mul.Tensor %{{.*}}, %[[MASK]]
// CHECK-NOT: native_dropout
func.func @eager_dropout(%x: !t) -> !t {
  %p = torch.constant.float 5.000000e-01
  %true = torch.constant.bool true
  %r:2 = torch.operator "torch.aten.native_dropout"(%x, %p, %true) {fusecut.threads = 512, fusecut.width = 4, fusecut.unit = 4} : (!t, !torch.float, !torch.bool) -> (!t, !torch.vtensor<[8],i1>)
  return %r#0 : !t
}
