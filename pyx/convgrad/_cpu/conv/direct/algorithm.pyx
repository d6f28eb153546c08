"""The plain sum of products, which takes any pass."""

from cpython.pycapsule cimport PyCapsule_New

from convgrad._cpu.conv.direct.dw cimport direct_dw_block
from convgrad._cpu.conv.direct.image cimport direct_block, pack_direct_filter
from convgrad._cpu.conv.direct.lanes cimport accepts_lanes, choose_lanes
from convgrad._cpu.conv.direct.planner cimport plan_direct, plan_direct_dw, plan_direct_fused_dx
from convgrad._cpu.conv.direct.state cimport Direct
from convgrad._cpu.conv.job cimport WHOLE_NUMBERS
from convgrad._cpu.conv.plan cimport NAN_CONFINED, Algorithm

cdef const char* variants[4]
variants[:] = [b"channel lanes", b"pixel lanes", b"group lanes", NULL]
cdef Algorithm algorithm = Algorithm(
    variants=&variants[0], accuracy=NAN_CONFINED, tolerates=WHOLE_NUMBERS, state_bytes=sizeof(Direct), accepts=accepts_lanes,
    estimate=choose_lanes, plan_image=plan_direct, plan_dw=plan_direct_dw, plan_fused_dx=plan_direct_fused_dx,
    pack_filter=pack_direct_filter, begin_task=NULL, image_block=direct_block, screen_block=NULL,
    dw_block=direct_dw_block, collect=NULL, prepare=NULL, next=NULL,
)
record = PyCapsule_New(&algorithm, NULL, NULL)
