// The sm_90a instructions that the kernel uses. Shared-memory addresses are 32-bit.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
#define DEVICE __device__ __forceinline__

struct alignas(64) TensorMap { char opaque[128]; };
struct Coordinates { int inner, middle, outer; };

template <int REGISTERS> DEVICE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(REGISTERS)); }
template <int REGISTERS> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(REGISTERS)); }

DEVICE int lane() { return threadIdx.x % 32; }

// Tells the compiler that a value is the same in all lanes, so that it can live in a uniform register.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// The sum of this lane's value and those of the lanes before it.
DEVICE u32 running_sum(u32 value) {
#pragma unroll
  for (int i = 1; i < 32; i *= 2) {
    const u32 earlier = __shfl_up_sync(~0u, value, i);
    if (lane() >= i) value += earlier;
  }
  return value;
}

// True in one lane of the warp, the same one every time.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// Programmatic dependent launch: this kernel may start before the one ahead of it in the stream has finished.

// No thread reads or writes global memory before this.
DEVICE void wait_for_earlier_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Barriers

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void barrier_wait(u32 barrier, u32 phase) {
  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 10000000; @!p bra again;}"
               :: "r"(barrier), "r"(phase) : "memory");
}

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

// Arrives once this thread's earlier cp.async copies have landed.
DEVICE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(barrier) : "memory");
}

template <int THREADS> DEVICE void named_barrier(int name) { asm volatile("barrier.sync %0, %1;" :: "r"(name), "n"(THREADS) : "memory"); }
template <int THREADS> DEVICE void named_barrier_arrive(int name) { asm volatile("barrier.arrive %0, %1;" :: "r"(name), "n"(THREADS) : "memory"); }

// Asynchronous copies

DEVICE void copy_float(u32 to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(to), "l"(from) : "memory");
}

// A piece of 16 bytes, `pieces` on from `first`; or zeros, if it does not exist. Written in C++, the address would take
// ten instructions, and the condition a branch.
DEVICE void copy_piece(u32 to, const char* first, u32 pieces, bool exists, bool wanted = true) {
  asm volatile("{.reg .b64 from; .reg .pred p; setp.ne.b32 p, %4, 0; mad.wide.u32 from, %2, 16, %1;"
               " @p cp.async.cg.shared.global [%0], [from], 16, %3;}"
               :: "r"(to), "l"(first), "r"(pieces), "r"(exists ? 16 : 0), "r"((int)wanted) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE void prefetch_line(const void* at) { asm volatile("prefetch.global.L1 [%0];" :: "l"(at)); }
DEVICE void prefetch_line_to_l2(const void* at) { asm volatile("prefetch.global.L2 [%0];" :: "l"(at)); }

// Stays where it is written, so that it can start long before its value is needed.
template <int BYTES> DEVICE u32 load_global(const void* array, i64 index) {
  u32 v;
  if constexpr (BYTES == 4) asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(v) : "l"((const char*)array + index * 4));
  else asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(v) : "l"((const char*)array + index * 2));
  return v;
}

DEVICE void load_global_words4(u32* v, const char* at) {
  asm volatile("ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "l"(at));
}

DEVICE void load_cached_words4(u32* v, const char* at) {
  asm volatile("ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "l"(at));
}

DEVICE void tma_prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }

// With CTAS > 1, the box lands at the same address, and on the same barrier, in every CTA of the cluster.
template <int CTAS> DEVICE void tma_load(u32 to, const TensorMap& map, Coordinates at, u32 barrier) {
  if constexpr (CTAS == 1)
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
                 :: "r"(to), "l"(&map), "r"(at.inner), "r"(at.middle), "r"(at.outer), "r"(barrier) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 :: "r"(to), "l"(&map), "r"(at.inner), "r"(at.middle), "r"(at.outer), "r"(barrier),
                    "h"((unsigned short)((1 << CTAS) - 1)) : "memory");
}

// For data that nothing else reads, so that it does not push the rest out of L2. Other loads take no hint at all: an
// evict-normal policy slows them where many SMs want the same lines.
DEVICE void tma_load_once(u32 to, const TensorMap& map, Coordinates at, u32 barrier) {
  asm volatile("{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
               " cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4}], [%5], policy;}"
               :: "r"(to), "l"(&map), "r"(at.inner), "r"(at.middle), "r"(at.outer), "r"(barrier) : "memory");
}

// A plain run of bytes, with the hint of tma_load_once or none.
template <bool ONCE> DEVICE void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier) {
  if constexpr (ONCE)
    asm volatile("{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
                 " cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], policy;}"
                 :: "r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
  else
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

template <bool ADD> DEVICE void tma_store(const TensorMap& map, Coordinates at, u32 from) {
  if constexpr (ADD)
    asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], [%4];"
                 :: "l"(&map), "r"(at.inner), "r"(at.middle), "r"(at.outer), "r"(from) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                 :: "l"(&map), "r"(at.inner), "r"(at.middle), "r"(at.outer), "r"(from) : "memory");
}

DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the latest PENDING of this thread's stores have read their source.
template <int PENDING> DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory"); }

// Orders this thread's writes to shared memory before what TMA and wgmma do there.
DEVICE void publish_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Shared memory

DEVICE float load_float(u32 at) {
  float v;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(v) : "r"(at) : "memory");
  return v;
}

DEVICE void load_floats2(float* v, u32 at) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v[0]), "=f"(v[1]) : "r"(at) : "memory");
}

DEVICE u32 load_word(u32 at) {
  u32 v;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(v) : "r"(at) : "memory");
  return v;
}

template <class Word> DEVICE void load_words4(Word* words, u32 at) {
  u32* v = (u32*)words;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "r"(at) : "memory");
}

template <int BYTES> DEVICE void load_bytes(u32* v, u32 at) {
  if constexpr (BYTES == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(v[0]) : "r"(at) : "memory");
  else if constexpr (BYTES == 4) v[0] = load_word(at);
  else if constexpr (BYTES == 8) asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(v[0]), "=r"(v[1]) : "r"(at) : "memory");
  else load_words4(v, at);
}

DEVICE void store_half_word(u32 at, unsigned short v) { asm volatile("st.shared.b16 [%0], %1;" :: "r"(at), "h"(v) : "memory"); }
DEVICE void store_word(u32 at, u32 v) { asm volatile("st.shared.b32 [%0], %1;" :: "r"(at), "r"(v) : "memory"); }

DEVICE void store_words2(u32 at, const u32* v) { asm volatile("st.shared.v2.b32 [%0], {%1, %2};" :: "r"(at), "r"(v[0]), "r"(v[1]) : "memory"); }

DEVICE void store_words4(u32 at, const u32* v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" :: "r"(at), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]) : "memory");
}

DEVICE void store_floats2(u32 at, const float* v) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" :: "r"(at), "f"(v[0]), "f"(v[1]) : "memory");
}

template <bool TRANSPOSE = false> DEVICE void load_matrices4(u32* v, u32 at) {
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "r"(at) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "r"(at) : "memory");
}

template <bool TRANSPOSE> DEVICE void store_matrices4(u32 at, u32 a, u32 b, u32 c, u32 d) {
  if constexpr (TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" :: "r"(at), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" :: "r"(at), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

// Clusters

DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// The same shared-memory address in another CTA.
DEVICE u32 in_cta(u32 at, u32 cta) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(at) : "r"(cta));
  return at;
}

DEVICE void barrier_arrive_in(u32 barrier, u32 cta) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(in_cta(barrier, cta)) : "memory");
}

// Stores into another CTA, and counts the bytes on a barrier there.
template <class Word> DEVICE void send_words4(u32 to, const Word* words, u32 barrier) {
  const u32* v = (const u32*)words;
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
               :: "r"(to), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]), "r"(barrier) : "memory");
}

// Tensor cores

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// Keeps the compiler from moving uses of these registers across the asynchronous wgmma.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
DEVICE void pin(int& value) { asm volatile("" : "+r"(value) :: "memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value) :: "memory"); }
DEVICE void pin(const char*& value) { asm volatile("" : "+l"(value) :: "memory"); }

template <class Value, int COUNT> DEVICE void pin(Value (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) pin(values[i]);
}
