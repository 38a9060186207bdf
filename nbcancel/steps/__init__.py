"""Steps, the session that owns them, and the interface of the devices that run them."""

from .activity import Activity, Inquiry
from .base_session import BaseSession
from .device import Device, DeviceStatus, Holder, Job
from .front_end import front_end, is_query
from .kernel_device import FORCE_ADVICE, run_here
from .outlet import Outlet, Stream
from .partial_run import PartialRun
from .report import Report
from .step import Step, current_step

__all__ = [
    "FORCE_ADVICE", "Activity", "BaseSession", "Device", "DeviceStatus", "Holder",
    "Inquiry", "Job", "Outlet", "PartialRun", "Report", "Step", "Stream", "current_step",
    "front_end", "is_query", "run_here",
]  # fmt: skip
