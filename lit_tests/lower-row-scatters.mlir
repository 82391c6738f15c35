// RUN: %opt --lower-row-scatters %s | %filecheck %s

!t = !torch.vtensor<[8,16],bf16>
!i = !torch.vtensor<[8,16],si64>
!args = tuple<!torch.int, !i, !t>

// CHECK-LABEL: @the_gradient_of_a_gather
// CHECK: torch.fusecut.row_scatter
func.func @the_gradient_of_a_gather(%x: !t {fusecut.layout = "device=cuda:0"}, %i: !i {fusecut.layout = "device=cuda:0"}, %j: !i {fusecut.layout = "device=cuda:0"}) -> !t {
  %none = torch.constant.none
  %no = torch.constant.bool false
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %rows = torch.constant.int 8
  %columns = torch.constant.int 16
  %sizes = torch.prim.ListConstruct %rows, %columns : (!torch.int, !torch.int) -> !torch.list<int>
  %g = torch.aten.gather %x, %one, %i, %no {fusecut.layout = ["device=cuda:0"]} : !t, !torch.int, !i, !torch.bool -> !t
  %z = torch.aten.full %sizes, %zero, %none, %none, %none, %none {fusecut.layout = ["device=cuda:0"]} : !torch.list<int>, !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !t
  %args = builtin.unrealized_conversion_cast %one, %i, %g : !torch.int, !i, !t to !args
  %d = "fusecut.update"(%z, %args) {fusecut.op = "aten.scatter_add_.default", fusecut.layout = ["device=cuda:0"]} : (!t, !args) -> !t
  return %d : !t
}

// CHECK-LABEL: @not_with_an_unchecked_index
// CHECK-NOT: torch.fusecut.row_scatter
func.func @not_with_an_unchecked_index(%x: !t {fusecut.layout = "device=cuda:0"}, %i: !i {fusecut.layout = "device=cuda:0"}, %j: !i {fusecut.layout = "device=cuda:0"}) -> !t {
  %none = torch.constant.none
  %no = torch.constant.bool false
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %rows = torch.constant.int 8
  %columns = torch.constant.int 16
  %sizes = torch.prim.ListConstruct %rows, %columns : (!torch.int, !torch.int) -> !torch.list<int>
  %g = torch.aten.gather %x, %one, %i, %no {fusecut.layout = ["device=cuda:0"]} : !t, !torch.int, !i, !torch.bool -> !t
  %z = torch.aten.full %sizes, %zero, %none, %none, %none, %none {fusecut.layout = ["device=cuda:0"]} : !torch.list<int>, !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !t
  %args = builtin.unrealized_conversion_cast %one, %j, %g : !torch.int, !i, !t to !args
  %d = "fusecut.update"(%z, %args) {fusecut.op = "aten.scatter_add_.default", fusecut.layout = ["device=cuda:0"]} : (!t, !args) -> !t
  return %d : !t
}
