"""What an AWS node class's status says: its subnets' zones, its AMIs and its reservations."""

import math
from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from joiner.manifests.document import Document
from joiner.manifests.fields import Expression, requirement
from joiner.model.frozen import FrozenMap
from joiner.model.node_classes import NodeClass
from joiner.model.prepaid import Reservation
from joiner.model.requirements import Operator
from joiner.model.wording import epoch_s


class _Subnet(Struct):
    zone: str = ""
    zone_id: str = field(name="zoneID", default="")


class _Ami(Struct):
    requirements: tuple[Expression, ...] = ()


class _Reservation(Struct, rename="camel"):
    id: str
    instance_type: str
    availability_zone: str
    reservation_type: Literal["default", "capacity-block"] = "default"
    state: Literal["active", "expiring"] = "active"
    interruptible: bool = False
    end_time: datetime | None = None
    usable_instance_count: Annotated[int, Meta(ge=0)] | None = None

    def model(self) -> Reservation:
        ends = epoch_s(self.end_time)
        return Reservation(
            id=self.id,
            instance_type=self.instance_type,
            zone=self.availability_zone,
            is_block=self.reservation_type == "capacity-block",
            interruptible=self.interruptible,
            ends=math.inf if ends is None else ends,
            expiring=self.state == "expiring",
            size=self.usable_instance_count,
        )


class _Status(Struct, rename="camel"):
    capacity_reservations: tuple[_Reservation, ...] = ()
    amis: tuple[_Ami, ...] = ()
    subnets: tuple[_Subnet, ...] = ()


class _Object(Struct):
    status: _Status = field(default_factory=_Status)


def with_status(node_class: NodeClass, doc: Document) -> NodeClass:
    status, at = doc.decode(_Object).status, doc.at("status.amis")
    subnets = [subnet for subnet in status.subnets if subnet.zone]
    images = (
        tuple(requirement(each, list(Operator), at / index) for each in ami.requirements)
        for index, ami in enumerate(status.amis)
    )
    return replace(
        node_class,
        images=tuple(images),
        reservations=tuple({r.id: r.model() for r in status.capacity_reservations}.values()),
        zones=tuple(sorted({subnet.zone for subnet in subnets})),
        zone_ids=FrozenMap({subnet.zone: subnet.zone_id for subnet in subnets if subnet.zone_id}),
    )
