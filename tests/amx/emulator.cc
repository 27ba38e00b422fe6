// Runs AMX instructions on a processor that lacks them. Preload it, as scripts/on-amx-emulator
// does.
//
// It grants a process's request for AMX. Each AMX instruction then raises SIGILL, and the handler
// decodes and executes it, as Intel's manual defines it. So the tests run the very machine code
// that the compiler emits. Whatever a real processor would fault on ends the process with a
// message.
#include <dlfcn.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include <array>
#include <bit>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr int kRegisters = 8, kRows = 16, kWords = 16;

void expect(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "AMX emulator: %s\n", fault);
  std::abort();
}

/// The 64 bytes that `ldtilecfg` reads.
struct Configuration {
  uint8_t palette, start_row;
  std::array<uint8_t, 14> reserved;
  std::array<uint16_t, 16> bytes;
  std::array<uint8_t, 16> rows;
};

struct Tile {
  int rows, bytes;
  std::array<std::array<uint32_t, kWords>, kRows> words;
};

thread_local std::array<Tile, kRegisters> tiles;

Tile& tile(int number) {
  expect(number < kRegisters && tiles.at(number).rows != 0, "the register is not configured");
  expect(tiles.at(number).bytes % 4 == 0, "the register's rows are not whole words");
  return tiles.at(number);
}

void configure(const uint8_t* address) {
  Configuration given{};
  std::memcpy(&given, address, sizeof given);
  expect(given.palette == 1 && given.start_row == 0 && given.reserved == decltype(given.reserved)(),
         "the configuration's header is wrong");
  for (int i = 0; i < std::ssize(given.rows); ++i) {
    const int rows = given.rows.at(i), bytes = given.bytes.at(i);
    expect(i < kRegisters ? rows <= kRows && bytes <= 4 * kWords && (rows == 0) == (bytes == 0)
                          : rows == 0 && bytes == 0,
           "a register's shape is wrong");
    if (i < kRegisters) tiles.at(i) = {rows, bytes, {}};
  }
}

/// AMX treats a subnormal as zero, going in and coming out.
float flushed(float x) { return std::abs(x) < 0x1p-126F ? std::copysign(0.0F, x) : x; }

/// The even elements of each word have one sum, and the odd elements another.
void multiply_bfloat16(Tile& c, const Tile& a, const Tile& b) {
  const auto element = [](uint32_t word, int half) {
    return flushed(std::bit_cast<float>(word >> 16 * half << 16));
  };
  for (int m = 0; m < c.rows; ++m) {
    std::array<std::array<float, kWords>, 2> sums{};
    for (int k = 0; k < b.rows; ++k) {
      for (int half = 0; half < 2; ++half) {
        const float left = element(a.words[m][k], half);
        for (int n = 0; n < kWords; ++n) {
          sums[half][n] = flushed(std::fma(left, element(b.words[k][n], half), sums[half][n]));
        }
      }
    }
    for (int n = 0; n < c.bytes / 4; ++n) {
      const float before = flushed(std::bit_cast<float>(c.words[m][n]));
      c.words[m][n] = std::bit_cast<uint32_t>(flushed(before + flushed(sums[0][n] + sums[1][n])));
    }
  }
}

/// Unsigned bytes on the left, and signed ones on the right.
void multiply_bytes(Tile& c, const Tile& a, const Tile& b) {
  for (int m = 0; m < c.rows; ++m) {
    for (int k = 0; k < b.rows; ++k) {
      for (int shift = 0; shift < 32; shift += 8) {
        const int left = static_cast<uint8_t>(a.words[m][k] >> shift);
        for (int n = 0; n < c.bytes / 4; ++n) {
          c.words[m][n] += left * static_cast<int8_t>(b.words[k][n] >> shift);
        }
      }
    }
  }
}

/// An instruction with a three-byte VEX prefix.
struct Instruction {
  int opcode;  ///< With the implied prefix in its high byte: 0, or 1 to 3 for 66, F3 and F2.
  int reg, rm, third;
  bool has_memory;
  uint8_t* base = nullptr;  ///< With the displacement.
  int64_t index = 0;        ///< Scaled. For a tile's load or store, it is the stride.
  int length = 5;

  Instruction(const uint8_t* code, const greg_t* registers)
      : opcode((code[2] & 3) << 8 | code[3]),
        reg(code[4] >> 3 & 7),
        rm(code[4] & 7),
        third(~code[2] >> 3 & 15),
        has_memory(code[4] >> 6 != 3) {
    expect(code[0] == 0xC4 && (code[1] & 0x1F) == 2, "an illegal instruction that is not AMX's");
    if (has_memory) read_address(code, registers);
  }

 private:
  void read_address(const uint8_t* code, const greg_t* registers) {
    constexpr std::array kNames{REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                REG_R12, REG_R13, REG_R14, REG_R15};
    constexpr int kRsp = 4, kRbp = 5;
    const int mode = code[4] >> 6, high_index = ~code[1] >> 3 & 8, high_base = ~code[1] >> 2 & 8;
    int low_base = rm;
    if (rm == kRsp) {  // A SIB byte follows.
      const int sib = code[length++], number = high_index | (sib >> 3 & 7);
      if (number != kRsp) index = registers[kNames.at(number)] << (sib >> 6);
      low_base = sib & 7;
    }
    expect(mode != 0 || low_base != kRbp, "an address with no base register is not emulated");
    int32_t displacement = 0;
    if (mode == 1) displacement = (code[length++] ^ 0x80) - 0x80;
    if (mode == 2) {
      std::memcpy(&displacement, code + length, sizeof displacement);
      length += sizeof displacement;
    }
    base = std::bit_cast<uint8_t*>(registers[kNames.at(high_base | low_base)] + displacement);
  }
};

enum Opcode : uint16_t {
  kConfigureOrRelease = 0x049,
  kZero = 0x349,
  kLoad = 0x34B,
  kLoadWithHint = 0x14B,
  kStore = 0x24B,
  kMultiplyBfloat16 = 0x25C,
  kMultiplyBytes = 0x15E,
};

void execute(const Instruction& in) {
  if (in.opcode == kConfigureOrRelease) {
    tiles = {};
    if (in.has_memory) configure(in.base + in.index);
    return;
  }
  Tile& first = tile(in.reg);
  if (in.opcode == kZero) {
    first.words = {};
  } else if (in.opcode == kLoad || in.opcode == kLoadWithHint || in.opcode == kStore) {
    for (int row = 0; row < first.rows; ++row) {
      void *memory = in.base + row * in.index, *words = first.words[row].data();
      std::memcpy(in.opcode == kStore ? memory : words, in.opcode == kStore ? words : memory,
                  first.bytes);
    }
  } else {
    expect(in.opcode == kMultiplyBfloat16 || in.opcode == kMultiplyBytes, "an unknown opcode");
    const Tile &a = tile(in.rm), &b = tile(in.third);
    expect(&a != &b && &a != &first && &b != &first, "a product needs three different registers");
    expect(a.rows == first.rows && a.bytes == 4 * b.rows && b.bytes == first.bytes,
           "the shapes of a product do not match");
    (in.opcode == kMultiplyBytes ? multiply_bytes : multiply_bfloat16)(first, a, b);
  }
}

void on_illegal_instruction(int /*signal*/, siginfo_t* /*info*/, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const Instruction instruction(std::bit_cast<const uint8_t*>(registers[REG_RIP]), registers);
  execute(instruction);
  registers[REG_RIP] += instruction.length;
}

/// Whether the operating system has turned on a real AMX, which XCR0 tells.
bool has_real_amx() {
  unsigned saved = 0;  // NOLINT(misc-const-correctness): the instruction writes it.
  asm("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  return (saved >> 17 & 1) != 0;
}

}  // namespace

/// Stands in for the C library's function. A system call has at most six arguments.
extern "C" long emulated_syscall(long number, long a, long b, long c, long d, long e,
                                 long f) asm("syscall");
extern "C" long emulated_syscall(long number, long a, long b, long c, long d, long e, long f) {
  constexpr long kRequestPermission = 0x1023;
  if (number == SYS_arch_prctl && a == kRequestPermission && !has_real_amx()) {
    struct sigaction action = {};
    action.sa_sigaction = on_illegal_instruction;
    action.sa_flags = SA_SIGINFO;
    return sigaction(SIGILL, &action, nullptr);
  }
  static const auto real = reinterpret_cast<long (*)(long, ...)>(dlsym(RTLD_NEXT, "syscall"));
  return real(number, a, b, c, d, e, f);
}
