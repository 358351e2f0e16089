"""A correction of asyncua's data change filter, which ignores a change of status and mishandles NaN.

OPC 10000-4 applies a deadband to values only. A change of status is always reported, and so is one to or from NaN.
"""

import math
from typing import Any

from asyncua import Server, ua
from asyncua.server.monitored_item_service import MonitoredItemService, MonitoredItemValues


class _MonitoredItemService(MonitoredItemService):
    @staticmethod
    def _is_data_changed(values: MonitoredItemValues, trigger: ua.DataChangeTrigger) -> bool:
        previous = values.get_old_datavalue()
        current = values.get_current_datavalue()
        if _is_nan(previous) and _is_nan(current) and trigger != ua.DataChangeTrigger.StatusValueTimestamp:
            return previous.StatusCode != current.StatusCode
        return MonitoredItemService._is_data_changed(values, trigger)

    def _is_deadband_exceeded(self, values: MonitoredItemValues, change_filter: ua.DataChangeFilter) -> bool:
        previous = values.get_old_datavalue()
        current = values.get_current_datavalue()
        if previous is None or previous.StatusCode != current.StatusCode or _is_nan(previous) != _is_nan(current):
            return True
        return super()._is_deadband_exceeded(values, change_filter)


def _is_nan(data_value: ua.DataValue | None) -> bool:
    value = data_value.Value.Value if data_value and data_value.Value else None
    return isinstance(value, float) and math.isnan(value)


def install_deadband_filter(server: Server) -> None:
    """Make the subscriptions of `server`, and of no other server, use the corrected filter."""
    service = server.iserver.subscription_service
    create_default_subscription = service.create_subscription

    async def create_subscription(*args: Any, **kwargs: Any) -> ua.CreateSubscriptionResult:
        result = await create_default_subscription(*args, **kwargs)
        subscription = service.subscriptions[result.SubscriptionId]
        subscription.monitored_item_srv = _MonitoredItemService(subscription, service.aspace)
        return result

    service.create_subscription = create_subscription
