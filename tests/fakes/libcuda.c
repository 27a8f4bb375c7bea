/* The driver calls that list GPUs. FAKE_GPUS says how many there are, or, below zero, which error to give. */
#include <stdio.h>
#include <stdlib.h>

static int count(void) { return atoi(getenv("FAKE_GPUS")); }

int cuInit(unsigned flags) { return flags ? 1 : count() > 0 ? 0 : count() ? -count() : 100; }
int cuDriverGetVersion(int *version) { return *version = 12080, 0; }
int cuDeviceGetCount(int *found) { return *found = count(), 0; }
int cuDeviceGet(int *device, int index) { return *device = index, index < count() ? 0 : 101; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Fake GPU"), device < count() ? 0 : 101; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return uuid[15] = device, 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = (size_t)80 << 30, device < count() ? 0 : 101; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? 9 : 0;
    return device < count() && (attribute == 75 || attribute == 76) ? 0 : 1;
}
