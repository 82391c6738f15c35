// RUN: %opt --exclude-views %s | %filecheck %s

!t = !torch.vtensor<[512,512],f32>

// CHECK-LABEL: @only_a_view
// CHECK-NEXT: torch.aten.t %arg0
// CHECK-NEXT: return
func.func @only_a_view(%x: !t) -> !t {
  %r = "fusecut.group"(%x) ({
  ^bb0(%in: !t):
    %t = torch.aten.t %in {fusecut.layout = ["strides=[1, 512]"]} : !t -> !t
    "fusecut.yield"(%t) : (!t) -> ()
  }) {fusecut.layout = ["strides=[1, 512]"]} : (!t) -> !t
  return %r : !t
}

// CHECK-LABEL: @single_op
// CHECK-NEXT: torch.aten.sin %arg0 {{.*}}nothing to fuse with
func.func @single_op(%x: !t) -> !t {
  %r = "fusecut.group"(%x) ({
  ^bb0(%in: !t):
    %a = torch.aten.sin %in : !t -> !t
    "fusecut.yield"(%a) : (!t) -> ()
  }) : (!t) -> !t
  return %r : !t
}

// CHECK-LABEL: @not_two_ops
// CHECK-NEXT: fusecut.group
func.func @not_two_ops(%x: !t) -> !t {
  %r = "fusecut.group"(%x) ({
  ^bb0(%in: !t):
    %a = torch.aten.sin %in : !t -> !t
    %b = torch.aten.cos %a : !t -> !t
    "fusecut.yield"(%b) : (!t) -> ()
  }) : (!t) -> !t
  return %r : !t
}

// CHECK-LABEL: @not_a_single_op_that_transposes_on_cuda
// CHECK-NEXT: fusecut.group
func.func @not_a_single_op_that_transposes_on_cuda(%x: !t {fusecut.layout = "device=cuda:0"}) -> !t {
  %r = "fusecut.group"(%x) ({
  ^bb0(%in: !t):
    %t = torch.aten.t %in {fusecut.layout = ["strides=[1, 512]; device=cuda:0"]} : !t -> !t
    %a = torch.aten.mul.Tensor %in, %t {fusecut.layout = ["device=cuda:0"]} : !t, !t -> !t
    "fusecut.yield"(%a) : (!t) -> ()
  }) {fusecut.layout = ["device=cuda:0"]} : (!t) -> !t
  return %r : !t
}

!large = !torch.vtensor<[2048,2048],f32>

// CHECK-LABEL: @not_a_single_op_that_makes_a_large_result_on_cuda
// CHECK-NEXT: torch.aten.mm
// CHECK-NEXT: fusecut.group
func.func @not_a_single_op_that_makes_a_large_result_on_cuda(%x: !large {fusecut.layout = "device=cuda:0"}) -> !large {
  %y = torch.aten.mm %x, %x {fusecut.layout = ["device=cuda:0"]} : !large, !large -> !large
  %r = "fusecut.group"(%y) ({
  ^bb0(%in: !large):
    %a = torch.aten.sin %in {fusecut.layout = ["device=cuda:0"]} : !large -> !large
    "fusecut.yield"(%a) : (!large) -> ()
  }) {fusecut.layout = ["device=cuda:0"]} : (!large) -> !large
  return %r : !large
}
