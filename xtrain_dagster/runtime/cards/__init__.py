"""What each driver and tool says about this machine's cards. Nothing here opens one."""
