"""Wine 8 aborts in two calls that Python 3.12 makes. Python has a fallback for each."""

import _winapi
import platform


def no_wmi(*_query):
    raise OSError("not under Wine")


platform._wmi_query = no_wmi
vars(_winapi).pop("CopyFile2", None)
