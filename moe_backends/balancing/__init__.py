"""From loads to a placement. Nothing here touches a layer or a process group."""
