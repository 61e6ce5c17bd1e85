/* A stand-in for a JIT. It maps memory for generated code, and for each number N that it reads, calls hit() with each
 * of the first N addresses there. */
#include <stdio.h>
#include <sys/mman.h>

__attribute__((noipa)) void hit(char *address) { asm volatile("" ::: "memory"); }

int main(void)
{
	char *code = mmap(NULL, 1 << 16, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int count = 0;
	do {
		for (int n = 0; n < count; n++)
			hit(code + n);
		printf("%lu\n", (unsigned long)code);
		fflush(stdout);
	} while (scanf("%d", &count) == 1);
	return 0;
}
