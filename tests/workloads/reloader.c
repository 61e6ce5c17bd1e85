/* reloader LIBRARY...: loads each in turn where the last was, and has its `enter` call hit(). After each it waits. */
#include <dlfcn.h>
#include <stdio.h>

__attribute__((noipa)) void hit(void) { asm volatile(""); }

int main(int argc, char **argv)
{
	for (char **path = argv + 1; *path; path++) {
		void *library = dlopen(*path, RTLD_NOW);
		void (*enter)(void (*)(void)) = dlsym(library, "enter");

		enter(hit);
		dlclose(library);
		printf("%ld\npaused\n", (long)enter);
		fflush(stdout);
		getchar();
	}
}
