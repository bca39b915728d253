// What a kernel sees of the emulated GPU.
#pragma once

struct Dimensions {
  unsigned x, y, z;
};

extern Dimensions threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

void barrier();
unsigned exchange(unsigned word, int lanes);
bool may_access(const void* address, unsigned long size);
bool may_read(const void* address, unsigned long size);    // past an allocation's last byte too
bool may_update(const void* address, unsigned long size);  // in shared memory too
void fail(const char* why);
unsigned long long* shared_memory();

}  // namespace emulation
