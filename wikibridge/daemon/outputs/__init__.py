"""What Maui gave the scripts around it: files in STATDIR, and calls to a site's own programs.

Both are services beside the managers. They listen to `Core.save`, which only adds to their queues,
and do the slow part in tasks of their own. So neither a hung disk nor a hung program delays a
start. Under SERVERMODE TEST they do nothing.

    statistics    keeps STATDIR current
    workload      the daily files: each finished job once, also across a crash
    job_formats   a finished job as a line of those, and as FEEDBACKPROGRAM's arguments
    programs      runs NOTIFICATIONPROGRAM and FEEDBACKPROGRAM
    events        what NOTIFICATIONPROGRAM is told
"""
