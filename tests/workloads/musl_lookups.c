/* Built with musl: three calls of getaddrinfo that find an address, and two that do not. */

#include <netdb.h>
#include <stddef.h>

int main(void)
{
    struct addrinfo numeric = {.ai_flags = AI_NUMERICHOST}, *found;

    for (int i = 0; i < 5; i++)
        if (getaddrinfo(i < 3 ? "127.0.0.1" : "no.number", NULL, &numeric, &found) != (i < 3 ? 0 : EAI_NONAME))
            return 1;
}
