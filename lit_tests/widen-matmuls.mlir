// RUN: %opt --form-matmuls --widen-matmuls %s | %filecheck %s

!h = !torch.vtensor<[64,64],bf16>
!f = !torch.vtensor<[64,64],f32>

// CHECK-LABEL: @a_gradient
// CHECK: %[[W:.*]] = "fusecut.matmul"{{.*}} -> {{.*}}f32>
// CHECK-NEXT: return %[[W]]
func.func @a_gradient(%g: !h {fusecut.layout = "device=cuda:0"}, %x: !h {fusecut.layout = "device=cuda:0"}) -> !f {
  %f32 = torch.constant.int 6
  %n = torch.constant.none
  %no = torch.constant.bool false
  %h = torch.aten.mm %g, %x {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !h, !h -> !h
  %w = torch.aten._to_copy %h, %f32, %n, %n, %n, %no, %n {fusecut.layout = ["device=cuda:0"]} : !h, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !f
  return %w : !f
}

// CHECK-LABEL: @not_in_forward
// CHECK: %[[H:.*]] = "fusecut.matmul"(%
// CHECK: torch.aten._to_copy %[[H]]
func.func @not_in_forward(%g: !h {fusecut.layout = "device=cuda:0"}, %x: !h {fusecut.layout = "device=cuda:0"}) -> !f {
  %f32 = torch.constant.int 6
  %n = torch.constant.none
  %no = torch.constant.bool false
  %h = torch.aten.mm %g, %x {fusecut.layout = ["device=cuda:0"]} : !h, !h -> !h
  %w = torch.aten._to_copy %h, %f32, %n, %n, %n, %no, %n {fusecut.layout = ["device=cuda:0"]} : !h, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !f
  return %w : !f
}

!half = !torch.vtensor<[64,64],f16>

// CHECK-LABEL: @not_in_float16
// CHECK-NOT: "fusecut.matmul"{{.*}} -> {{.*}}f32>
// CHECK: return
func.func @not_in_float16(%g: !half {fusecut.layout = "device=cuda:0"}, %x: !half {fusecut.layout = "device=cuda:0"}) -> !f {
  %h = torch.aten.mm %g, %x {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !half, !half -> !half
  %f32 = torch.constant.int 6
  %none = torch.constant.none
  %no = torch.constant.bool false
  %w = torch.aten._to_copy %h, %f32, %none, %none, %none, %no, %none {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !half, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !f
  return %w : !f
}

// CHECK-LABEL: @not_a_cast_that_a_kernel_reads
// CHECK-NOT: "fusecut.matmul"{{.*}} -> {{.*}}f32>
// CHECK: return
func.func @not_a_cast_that_a_kernel_reads(%g: !h {fusecut.layout = "device=cuda:0"}, %x: !h {fusecut.layout = "device=cuda:0"}) -> !f {
  %h = torch.aten.mm %g, %x {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !h, !h -> !h
  %f32 = torch.constant.int 6
  %none = torch.constant.none
  %no = torch.constant.bool false
  %w = torch.aten._to_copy %h, %f32, %none, %none, %none, %no, %none {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !h, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !f
  %s = torch.aten.sin %w {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !f -> !f
  return %s : !f
}
