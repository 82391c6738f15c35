// RUN: %opt --form-matmuls --accumulate-matmuls %s | %filecheck %s

!big = !torch.vtensor<[4096,2048],bf16>
!weight = !torch.vtensor<[2048,2048],bf16>
!thin = !torch.vtensor<[4096,16],bf16>
!flat = !torch.vtensor<[16,2048],bf16>

// CHECK-LABEL: @a_layer_and_its_adapter
// CHECK: %[[Z:.*]] = "fusecut.matmul"(%arg2, %arg3
// CHECK: %[[S:.*]] = "fusecut.matmul"(%arg0, %arg1, %[[Z]])
// CHECK-NEXT: return %[[S]]
func.func @a_layer_and_its_adapter(%x: !big {fusecut.layout = "device=cuda:0"}, %w: !weight {fusecut.layout = "device=cuda:0"}, %t: !thin {fusecut.layout = "device=cuda:0"}, %b: !flat {fusecut.layout = "device=cuda:0"}) -> !big {
  %one = torch.constant.int 1
  %y = torch.aten.mm %x, %w {fusecut.layout = ["device=cuda:0"]} : !big, !weight -> !big
  %z = torch.aten.mm %t, %b {fusecut.layout = ["device=cuda:0"]} : !thin, !flat -> !big
  %s = torch.aten.add.Tensor %y, %z, %one {fusecut.layout = ["device=cuda:0"]} : !big, !big, !torch.int -> !big
  return %s : !big
}

// CHECK-LABEL: @not_if_a_summand_is_returned
// CHECK-NOT: "fusecut.matmul"(%{{.*}}, %{{.*}}, %{{[0-9]+}})
// CHECK: return
func.func @not_if_a_summand_is_returned(%x: !big {fusecut.layout = "device=cuda:0"}, %w: !weight {fusecut.layout = "device=cuda:0"}, %t: !thin {fusecut.layout = "device=cuda:0"}, %b: !flat {fusecut.layout = "device=cuda:0"}) -> (!big, !big) {
  %one = torch.constant.int 1
  %y = torch.aten.mm %x, %w {fusecut.layout = ["device=cuda:0"]} : !big, !weight -> !big
  %z = torch.aten.mm %t, %b {fusecut.layout = ["device=cuda:0"]} : !thin, !flat -> !big
  %s = torch.aten.add.Tensor %y, %z, %one {fusecut.layout = ["device=cuda:0"]} : !big, !big, !torch.int -> !big
  return %s, %y : !big, !big
}

!row = !torch.vtensor<[2048],bf16>

// CHECK-LABEL: @the_adapter_takes_the_bias
// CHECK: %[[Z:.*]] = "fusecut.matmul"(%arg2, %arg3, %arg4)
// CHECK: %[[S:.*]] = "fusecut.matmul"(%arg0, %arg1, %[[Z]])
// CHECK-NEXT: return %[[S]]
func.func @the_adapter_takes_the_bias(%x: !big {fusecut.layout = "device=cuda:0"}, %w: !weight {fusecut.layout = "device=cuda:0"}, %t: !thin {fusecut.layout = "device=cuda:0"}, %b: !flat {fusecut.layout = "device=cuda:0"}, %bias: !row {fusecut.layout = "device=cuda:0"}) -> !big {
  %one = torch.constant.int 1
  %y = torch.aten.addmm %bias, %x, %w, %one, %one {fusecut.layout = ["device=cuda:0"]} : !row, !big, !weight, !torch.int, !torch.int -> !big
  %z = torch.aten.mm %t, %b {fusecut.layout = ["device=cuda:0"]} : !thin, !flat -> !big
  %s = torch.aten.add.Tensor %y, %z, %one {fusecut.layout = ["device=cuda:0"]} : !big, !big, !torch.int -> !big
  return %s : !big
}
