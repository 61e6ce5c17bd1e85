"""HotSpot, the JVM of OpenJDK. Its library describes its own structures, and the unwinder reads those in the process.

The process is never stopped, so all is read some time after the hit. freeing.py tells when that leaves a doubt.
"""

LIBRARY = "libjvm.so"
