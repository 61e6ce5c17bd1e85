/* NEED ends the program unless a condition holds, and prints that condition with the last error. */
#include <stdio.h>
#include <stdlib.h>

#define NEED(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))
