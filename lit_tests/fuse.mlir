// RUN: %opt --fuse %s | %filecheck %s

!t = !torch.vtensor<[64,64],f32>
!column = !torch.vtensor<[64,1],f32>
!one = !torch.vtensor<[],f32>
!c = !torch.vtensor<[64,64],complex<f32>>

// CHECK-LABEL: @chain
// CHECK-NEXT: "fusecut.group"(%arg0)
// CHECK-NEXT: ^bb0
// CHECK-NEXT: torch.aten.sin
// CHECK-NEXT: torch.aten.cos
// CHECK-NEXT: fusecut.yield
func.func @chain(%x: !t) -> !t {
  %a = torch.aten.sin %x : !t -> !t
  %b = torch.aten.cos %a : !t -> !t
  return %b : !t
}

// CHECK-LABEL: @not_a_dtype_that_kernels_lack
// CHECK-NEXT: torch.aten.sin {{.*}}kernels do not handle torch.complex64
// CHECK-NEXT: torch.aten.cos
func.func @not_a_dtype_that_kernels_lack(%x: !c) -> !c {
  %a = torch.aten.sin %x : !c -> !c
  %b = torch.aten.cos %a : !c -> !c
  return %b : !c
}

// CHECK-LABEL: @siblings
// CHECK-NEXT: %{{.*}}:2 = "fusecut.group"(%arg0)
// CHECK-NOT: fusecut.group
// CHECK: return
func.func @siblings(%x: !t) -> (!t, !t) {
  %a = torch.aten.sin %x : !t -> !t
  %b = torch.aten.cos %x : !t -> !t
  return %a, %b : !t, !t
}

// CHECK-LABEL: @not_around_a_library_call
// CHECK-NEXT: fusecut.group
// CHECK: torch.aten.mm {{.*}}a library call
// CHECK-NEXT: fusecut.group
func.func @not_around_a_library_call(%x: !t) -> !t {
  %a = torch.aten.sin %x : !t -> !t
  %m = torch.aten.mm %a, %x : !t, !t -> !t
  %b = torch.aten.mul.Tensor %a, %m : !t, !t -> !t
  return %b : !t
}

// CHECK-LABEL: @through_a_transpose
// CHECK-NEXT: fusecut.group
// CHECK-NOT: fusecut.group
// CHECK: torch.aten.t
// CHECK-NEXT: torch.aten.mul.Tensor
// CHECK-NOT: fusecut.group
// CHECK: return
func.func @through_a_transpose(%x: !t, %y: !t) -> !t {
  %a = torch.aten.sin %x : !t -> !t
  %t = torch.aten.t %a {fusecut.layout = ["strides=[1, 64]"]} : !t -> !t
  %b = torch.aten.mul.Tensor %y, %t : !t, !t -> !t
  return %b : !t
}

// CHECK-LABEL: @around_a_row_reduction
// CHECK: fusecut.group
// CHECK-NEXT: ^bb0
// CHECK-NEXT: torch.aten.exp
// CHECK-NEXT: torch.aten.amax
// CHECK-NEXT: torch.aten.div.Tensor
func.func @around_a_row_reduction(%x: !t) -> !t {
  %one = torch.constant.int 1
  %true = torch.constant.bool true
  %dims = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %a = torch.aten.exp %x : !t -> !t
  %m = torch.aten.amax %a, %dims, %true : !t, !torch.list<int>, !torch.bool -> !column
  %b = torch.aten.div.Tensor %a, %m : !t, !column -> !t
  return %b : !t
}

// CHECK-LABEL: @not_with_other_rows_of_a_reduction
// CHECK: torch.aten.amax
// CHECK-NEXT: fusecut.yield
// CHECK: fusecut.group
// CHECK: torch.aten.mul.Tensor
func.func @not_with_other_rows_of_a_reduction(%x: !t) -> !t {
  %one = torch.constant.int 1
  %true = torch.constant.bool true
  %dims = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %m = torch.aten.amax %x, %dims, %true : !t, !torch.list<int>, !torch.bool -> !column
  %t = torch.aten.t %m {fusecut.layout = ["strides=[1, 1]"]} : !column -> !torch.vtensor<[1,64],f32>
  %b = torch.aten.mul.Tensor %x, %t : !t, !torch.vtensor<[1,64],f32> -> !t
  return %b : !t
}

// CHECK-LABEL: @not_a_costly_number_into_each_thread
// CHECK: torch.aten.pow
// CHECK-NEXT: fusecut.yield
// CHECK: torch.aten.mul
func.func @not_a_costly_number_into_each_thread(%x: !t {fusecut.layout = "device=cuda:0"}, %n: !one {fusecut.layout = "device=cuda:0"}) -> !t {
  %p = torch.aten.pow.Tensor_Tensor %n, %n {fusecut.layout = ["device=cuda:0"]} : !one, !one -> !one
  %y = torch.aten.mul.Tensor %x, %p {fusecut.layout = ["device=cuda:0"]} : !t, !one -> !t
  return %y : !t
}

// CHECK-LABEL: @but_a_cheap_one
// CHECK: torch.aten.exp
// CHECK-NEXT: torch.aten.mul
func.func @but_a_cheap_one(%x: !t {fusecut.layout = "device=cuda:0"}, %n: !one {fusecut.layout = "device=cuda:0"}) -> !t {
  %p = torch.aten.exp %n {fusecut.layout = ["device=cuda:0"]} : !one -> !one
  %y = torch.aten.mul.Tensor %x, %p {fusecut.layout = ["device=cuda:0"]} : !t, !one -> !t
  return %y : !t
}
