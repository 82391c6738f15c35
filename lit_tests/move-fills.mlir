// RUN: %opt --move-fills %s | %filecheck %s

!t = !torch.vtensor<[4],f32>
!s = !torch.vtensor<[],f32>

// CHECK-LABEL: @a_number
// CHECK: %[[C:.*]] = torch.aten.full {{.*}}device=cuda:0
// CHECK-NEXT: torch.aten.copy %arg0, %[[C]]
func.func @a_number(%x: !t {fusecut.layout = "device=cuda:0"}) -> !t {
  %n = torch.constant.none
  %no = torch.constant.bool false
  %five = torch.constant.float 5.0
  %sizes = torch.prim.ListConstruct : () -> !torch.list<int>
  %c = torch.aten.full %sizes, %five, %n, %n, %n, %n : !torch.list<int>, !torch.float, !torch.none, !torch.none, !torch.none, !torch.none -> !s
  %r = torch.aten.copy %x, %c, %no {fusecut.layout = ["device=cuda:0"]} : !t, !s, !torch.bool -> !t
  return %r : !t
}

// CHECK-LABEL: @not_an_argument
// CHECK-NOT: torch.aten.full
// CHECK: torch.aten.copy %arg0, %arg1
func.func @not_an_argument(%x: !t {fusecut.layout = "device=cuda:0"}, %c: !s) -> !t {
  %no = torch.constant.bool false
  %r = torch.aten.copy %x, %c, %no {fusecut.layout = ["device=cuda:0"]} : !t, !s, !torch.bool -> !t
  return %r : !t
}

// CHECK-LABEL: @a_number_from_constants
// CHECK: %[[THREE:.*]] = torch.constant.float 3.0
// CHECK: %[[C:.*]] = torch.aten.full %{{.*}}, %[[THREE]], {{.*}}device=cuda:0
// CHECK-NEXT: torch.aten.div.Tensor %arg0, %[[C]]
func.func @a_number_from_constants(%x: !t {fusecut.layout = "device=cuda:0"}) -> !t {
  %n = torch.constant.none
  %nine = torch.constant.float 9.0
  %sizes = torch.prim.ListConstruct : () -> !torch.list<int>
  %c = torch.aten.full %sizes, %nine, %n, %n, %n, %n : !torch.list<int>, !torch.float, !torch.none, !torch.none, !torch.none, !torch.none -> !s
  %s = torch.aten.sqrt %c : !s -> !s
  %r = torch.aten.div.Tensor %x, %s {fusecut.layout = ["device=cuda:0"]} : !t, !s -> !t
  return %r : !t
}

// CHECK-LABEL: @not_from_an_argument
// CHECK-NOT: torch.aten.full
// CHECK: return
func.func @not_from_an_argument(%x: !t {fusecut.layout = "device=cuda:0"}, %c: !s) -> !t {
  %s = torch.aten.sqrt %c : !s -> !s
  %r = torch.aten.div.Tensor %x, %s {fusecut.layout = ["device=cuda:0"]} : !t, !s -> !t
  return %r : !t
}
