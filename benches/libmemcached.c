// Times libmemcached's weighted ketama for memcached.rs. It connects to nothing.
// Reads servers from its arguments and a key from each line of standard input. Prints the best
// nanoseconds of several rounds: a build, a lookup with MD5, and a lookup with FNV-1a.

#include <libmemcached/memcached.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

static char text[1 << 27];
static size_t lengths[1 << 20];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(int argc, char **argv) {
    size_t keys = 0;
    for (char *end = text; fgets(end, 256, stdin); end += lengths[keys++])
        lengths[keys] = strcspn(end, "\n");

    memcached_return_t status;
    memcached_server_list_st servers = NULL;
    for (int i = 1; i < argc; i++)
        servers = memcached_server_list_append_with_weight(servers, argv[i], 8080, 1, &status);

    memcached_st *client = NULL;
    double best = INFINITY;
    for (int round = 0; round < 50; round++) {
        memcached_free(client);
        client = memcached_create(NULL);
        memcached_behavior_set(client, MEMCACHED_BEHAVIOR_KETAMA_WEIGHTED, 1);
        double start = now();
        if (memcached_server_push(client, servers) != MEMCACHED_SUCCESS) return 1;
        best = fmin(best, now() - start);
    }
    printf("%f", best);

    memcached_hash_t hashes[] = {MEMCACHED_HASH_MD5, MEMCACHED_HASH_FNV1A_64};
    for (int hash = 0; hash < 2; hash++) {
        memcached_behavior_set(client, MEMCACHED_BEHAVIOR_HASH, hashes[hash]);
        best = INFINITY;
        for (int round = 0; round < 5; round++) {
            double start = now();
            const char *key = text;
            for (size_t i = 0; i < keys; key += lengths[i++])
                memcached_generate_hash(client, key, lengths[i]);
            best = fmin(best, (now() - start) / keys);
        }
        printf(" %f", best);
    }
}
