// RUN: %opt --form-matmuls --lower-matvecs %s | %filecheck %s

!row = !torch.vtensor<[1,512],bf16>
!rows = !torch.vtensor<[2,512],bf16>
!weight = !torch.vtensor<[512,512],bf16>

// CHECK-LABEL: @one_row
// CHECK: %[[P:.*]] = torch.aten.mul.Tensor {{.*}} -> !torch.vtensor<[512,512],f32>
// CHECK: torch.aten.sum.dim_IntList %[[P]]
// CHECK-NOT: "fusecut.matmul"
// CHECK: return
func.func @one_row(%x: !row {fusecut.layout = "device=cuda:0"}, %w: !weight {fusecut.layout = "strides=[1, 512]; device=cuda:0"}) -> !row {
  %y = torch.aten.mm %x, %w {fusecut.layout = ["device=cuda:0"]} : !row, !weight -> !row
  return %y : !row
}

// CHECK-LABEL: @not_two_rows
// CHECK-NEXT: torch.constant.none
// CHECK-NEXT: "fusecut.matmul"
func.func @not_two_rows(%x: !rows {fusecut.layout = "device=cuda:0"}, %w: !weight {fusecut.layout = "strides=[1, 512]; device=cuda:0"}) -> !rows {
  %y = torch.aten.mm %x, %w {fusecut.layout = ["device=cuda:0"]} : !rows, !weight -> !rows
  return %y : !rows
}

// CHECK-LABEL: @not_a_weight_whose_rows_cross_the_sum
// CHECK-NEXT: torch.constant.none
// CHECK-NEXT: "fusecut.matmul"
func.func @not_a_weight_whose_rows_cross_the_sum(%x: !row {fusecut.layout = "device=cuda:0"}, %w: !weight {fusecut.layout = "device=cuda:0"}) -> !row {
  %y = torch.aten.mm %x, %w {fusecut.layout = ["device=cuda:0"]} : !row, !weight -> !row
  return %y : !row
}
