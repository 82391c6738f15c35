// RUN: %opt --form-matmuls --scale-matmuls %s | %filecheck %s

!big = !torch.vtensor<[4096,2048],bf16>
!tall = !torch.vtensor<[2048,16],bf16>
!thin = !torch.vtensor<[4096,16],bf16>
!flat = !torch.vtensor<[16,2048],bf16>

// CHECK-LABEL: @from_a_result
// CHECK: %[[C:.*]] = {{.*}}torch.aten.mul.Tensor{{.*}}%arg1
// CHECK: %[[Y:.*]] = "fusecut.matmul"(%arg0, %[[C]]
// CHECK: torch.aten.sin %[[Y]]
func.func @from_a_result(%t: !thin {fusecut.layout = "device=cuda:0"}, %b: !flat {fusecut.layout = "device=cuda:0"}) -> !big {
  %two = torch.constant.float 2.0
  %z = torch.aten.mm %t, %b {fusecut.layout = ["device=cuda:0"]} : !thin, !flat -> !big
  %y = torch.aten.mul.Scalar %z, %two {fusecut.layout = ["device=cuda:0"]} : !big, !torch.float -> !big
  %s = torch.aten.sin %y {fusecut.layout = ["device=cuda:0"]} : !big -> !big
  return %s : !big
}

// CHECK-LABEL: @not_if_the_result_has_another_reader
// CHECK: %[[Z:.*]] = "fusecut.matmul"(%arg0, %arg1
// CHECK: torch.aten.mul.Scalar %[[Z]]
func.func @not_if_the_result_has_another_reader(%t: !thin {fusecut.layout = "device=cuda:0"}, %b: !flat {fusecut.layout = "device=cuda:0"}) -> (!big, !big) {
  %two = torch.constant.float 2.0
  %z = torch.aten.mm %t, %b {fusecut.layout = ["device=cuda:0"]} : !thin, !flat -> !big
  %y = torch.aten.mul.Scalar %z, %two {fusecut.layout = ["device=cuda:0"]} : !big, !torch.float -> !big
  %s = torch.aten.sin %y {fusecut.layout = ["device=cuda:0"]} : !big -> !big
  return %s, %z : !big, !big
}

// CHECK-LABEL: @from_an_operand
// CHECK: %[[C:.*]] = {{.*}}torch.aten.mul.Tensor{{.*}}%arg1
// CHECK: "fusecut.matmul"(%arg0, %[[C]]
func.func @from_an_operand(%g: !big {fusecut.layout = "device=cuda:0"}, %a: !tall {fusecut.layout = "device=cuda:0"}) -> !thin {
  %two = torch.constant.float 2.0
  %h = torch.aten.mul.Scalar %g, %two {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !big, !torch.float -> !big
  %d = torch.aten.mm %h, %a {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !big, !tall -> !thin
  return %d : !thin
}

// CHECK-LABEL: @not_if_the_scaled_operand_is_needed
// CHECK: %[[H:.*]] = torch.aten.mul.Scalar %arg0
// CHECK: "fusecut.matmul"(%[[H]], %arg1
func.func @not_if_the_scaled_operand_is_needed(%g: !big {fusecut.layout = "device=cuda:0"}, %a: !tall {fusecut.layout = "device=cuda:0"}) -> (!thin, !big) {
  %two = torch.constant.float 2.0
  %h = torch.aten.mul.Scalar %g, %two {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !big, !torch.float -> !big
  %d = torch.aten.mm %h, %a {fusecut.layout = ["device=cuda:0"], fusecut.origin = "backward"} : !big, !tall -> !thin
  return %d, %h : !thin, !big
}
