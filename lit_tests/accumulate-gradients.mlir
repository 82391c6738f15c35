// RUN: %opt --form-matmuls --accumulate-gradients %s | %filecheck %s

!left = !torch.vtensor<[32768,256],bf16>
!right = !torch.vtensor<[256,512],bf16>
!part = !torch.vtensor<[32768,512],bf16>
!sum = !torch.vtensor<[32768,512],f32>

// CHECK-LABEL: @two_chunks
// CHECK: %[[A:.*]] = "fusecut.matmul"(%arg0, %arg2, %none){{.*}} -> {{.*}}f32>
// CHECK: %[[S:.*]] = "fusecut.matmul"(%arg1, %arg2, %[[A]])
// CHECK-NEXT: return %[[S]]
func.func @two_chunks(%g0: !left {fusecut.layout = "strides=[1, 32768]; device=cuda:0"}, %g1: !left {fusecut.layout = "strides=[1, 32768]; device=cuda:0"}, %x: !right {fusecut.layout = "device=cuda:0"}) -> !sum {
  %none = torch.constant.none
  %no = torch.constant.bool false
  %one = torch.constant.int 1
  %float = torch.constant.int 6
  %a = torch.aten.mm %g0, %x {fusecut.layout = ["device=cuda:0"]} : !left, !right -> !part
  %b = torch.aten.mm %g1, %x {fusecut.layout = ["device=cuda:0"]} : !left, !right -> !part
  %wa = torch.aten._to_copy %a, %float, %none, %none, %none, %no, %none {fusecut.layout = ["device=cuda:0"]} : !part, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !sum
  %wb = torch.aten._to_copy %b, %float, %none, %none, %none, %no, %none {fusecut.layout = ["device=cuda:0"]} : !part, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !sum
  %s = torch.aten.add.Tensor %wa, %wb, %one {fusecut.layout = ["device=cuda:0"]} : !sum, !sum, !torch.int -> !sum
  return %s : !sum
}

// CHECK-LABEL: @not_if_a_part_is_returned
// CHECK-NOT: "fusecut.matmul"(%{{.*}}, %{{.*}}, %{{[0-9]+}})
// CHECK: return
func.func @not_if_a_part_is_returned(%g0: !left {fusecut.layout = "strides=[1, 32768]; device=cuda:0"}, %g1: !left {fusecut.layout = "strides=[1, 32768]; device=cuda:0"}, %x: !right {fusecut.layout = "device=cuda:0"}) -> (!sum, !part) {
  %none = torch.constant.none
  %no = torch.constant.bool false
  %one = torch.constant.int 1
  %float = torch.constant.int 6
  %a = torch.aten.mm %g0, %x {fusecut.layout = ["device=cuda:0"]} : !left, !right -> !part
  %b = torch.aten.mm %g1, %x {fusecut.layout = ["device=cuda:0"]} : !left, !right -> !part
  %wa = torch.aten._to_copy %a, %float, %none, %none, %none, %no, %none {fusecut.layout = ["device=cuda:0"]} : !part, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !sum
  %wb = torch.aten._to_copy %b, %float, %none, %none, %none, %no, %none {fusecut.layout = ["device=cuda:0"]} : !part, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !sum
  %s = torch.aten.add.Tensor %wa, %wb, %one {fusecut.layout = ["device=cuda:0"]} : !sum, !sum, !torch.int -> !sum
  return %s, %a : !sum, !part
}

// CHECK-LABEL: @not_a_sum_of_activations
// CHECK-NOT: "fusecut.matmul"(%{{.*}}, %{{.*}}, %{{[0-9]+}})
// CHECK: return
func.func @not_a_sum_of_activations(%g0: !left {fusecut.layout = "device=cuda:0"}, %g1: !left {fusecut.layout = "device=cuda:0"}, %x: !right {fusecut.layout = "device=cuda:0"}) -> !sum {
  %none = torch.constant.none
  %no = torch.constant.bool false
  %one = torch.constant.int 1
  %float = torch.constant.int 6
  %a = torch.aten.mm %g0, %x {fusecut.layout = ["device=cuda:0"]} : !left, !right -> !part
  %b = torch.aten.mm %g1, %x {fusecut.layout = ["device=cuda:0"]} : !left, !right -> !part
  %wa = torch.aten._to_copy %a, %float, %none, %none, %none, %no, %none {fusecut.layout = ["device=cuda:0"]} : !part, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !sum
  %wb = torch.aten._to_copy %b, %float, %none, %none, %none, %no, %none {fusecut.layout = ["device=cuda:0"]} : !part, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !sum
  %s = torch.aten.add.Tensor %wa, %wb, %one {fusecut.layout = ["device=cuda:0"]} : !sum, !sum, !torch.int -> !sum
  return %s : !sum
}
