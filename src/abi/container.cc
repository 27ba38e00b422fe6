#include "abi/container.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/error.h"

namespace flambeau {
namespace {

constexpr std::string_view kMagic = "FLAMBEAU";
static_assert(kLeadBytes == kMagic.size() + sizeof(kFormatVersion));
constexpr size_t kTrailerBytes = sizeof(stored::Extent) + kMagic.size();

template <class T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

template <class T>
T read_at(const Bytes& file, size_t offset) {
  T value;
  const std::string_view bytes = file.slice(offset, sizeof(T)).view;
  std::memcpy(&value, bytes.data(), bytes.size());
  return value;
}

[[noreturn]] void refuse_foreign(std::string_view file) {
  if (file.starts_with("PK")) {
    throw FormatError(
        "this is a zip archive, not a compiled model; if it is a .pt2 file, compile it "
        "first with `flambeau compile`");
  }
  throw FormatError(cat(file.empty() ? "the file is empty" : "this is not a .flam file",
                        "; make one with `flambeau compile model.pt2 -o model.flam`"));
}

std::string_view read_checked(const Bytes& file, const stored::Extent& extent) {
  const std::string_view data = locate(file, extent);
  if (checksum(data) != extent.checksum()) {
    throw FormatError("the file is damaged; copy or compile it again");
  }
  return data;
}

/// FlatBuffers' verifier checks the alignment of a vector's length, but not of its 8-byte items.
bool has_aligned_vectors(const stored::Artifact& header) {
  const auto is_aligned = [](const auto* items) {
    return items == nullptr || items->size() == 0 ||
           reinterpret_cast<uintptr_t>(items->Data()) % 8 == 0;
  };
  const auto ports_are = [&](const auto* ports) {
    return std::all_of(ports->begin(), ports->end(), [&](const stored::Port* port) {
      return is_aligned(port->example()) && is_aligned(port->order()) && is_aligned(port->bounds());
    });
  };
  bool all = is_aligned(header.weights());
  for (const stored::Variant* variant : *header.variants()) {
    all = all && is_aligned(variant->images());
    for (const stored::Function* f : *variant->functions()) {
      all = all && is_aligned(f->registers()) && ports_are(f->inputs()) && ports_are(f->outputs());
      for (size_t i = 0; f->calls() != nullptr && i < f->calls()->size(); ++i) {
        all = all && ports_are(f->calls()->Get(i)->inputs()) &&
              ports_are(f->calls()->Get(i)->outputs());
      }
    }
  }
  return all;
}

bool is_well_formed(std::string_view header) {
  constexpr flatbuffers::uoffset_t kDeepest = 16, kMostTables = 1 << 24;
  if (header.size() >= FLATBUFFERS_MAX_BUFFER_SIZE) return false;
  flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(header.data()), header.size(),
                                 kDeepest, kMostTables);
  return stored::VerifyArtifactBuffer(verifier) &&
         has_aligned_vectors(*stored::GetArtifact(header.data()));
}

}  // namespace

uint64_t checksum(std::string_view data) { return XXH3_64bits(data.data(), data.size()); }

ContainerWriter::ContainerWriter(OutputFile& file) : file_(file) {
  file_.append(kMagic);
  file_.append(bytes_of(kFormatVersion));
}

stored::Extent ContainerWriter::add(std::string_view data) {
  const XXH128_hash_t hash = XXH3_128bits(data.data(), data.size());
  const auto [entry, is_new] = written_.try_emplace({data.size(), hash.low64, hash.high64});
  if (!is_new) return entry->second;
  const size_t offset = round_up(file_.size(), kFileAlignment);
  file_.append(std::string(offset - file_.size(), '\0'));
  file_.append(data);
  return entry->second = {offset, data.size(), checksum(data)};
}

void ContainerWriter::finish(const stored::ArtifactT& header) {
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(stored::Artifact::Pack(builder, &header));
  file_.append(bytes_of(
      add({reinterpret_cast<const char*>(builder.GetBufferPointer()), builder.GetSize()})));
  file_.append(kMagic);
}

bool looks_like_artifact(std::string_view file) { return file.starts_with(kMagic); }

void check_lead(const Bytes& file) {
  if (!looks_like_artifact(file.view)) refuse_foreign(file.view);
  const auto version = read_at<uint32_t>(file, kMagic.size());
  if (version < 1 || version > kFormatVersion) {
    throw FormatError(cat("the file has format version ", version,
                          ", and this release reads versions 1 to ", kFormatVersion,
                          "; upgrade Flambeau"));
  }
}

const stored::Artifact& read_header(const Bytes& file) {
  check_lead(file);
  if (file.view.size() < kLeadBytes + kTrailerBytes || !file.view.ends_with(kMagic)) {
    throw FormatError("the file is truncated; copy or compile it again");
  }
  const auto place = read_at<stored::Extent>(file, file.view.size() - kTrailerBytes);
  const std::string_view bytes = read_checked(file, place);
  if (place.offset() % kFileAlignment != 0 || !is_well_formed(bytes)) {
    throw FormatError("the file's header is malformed; compile it again");
  }
  const stored::Artifact& header = *stored::GetArtifact(bytes.data());
  for (const stored::Variant* variant : *header.variants()) {
    read_checked(file, *variant->library());
    if (variant->images() == nullptr) continue;
    for (const stored::Extent* image : *variant->images()) read_checked(file, *image);
  }
  if (header.assets() != nullptr) {
    for (const stored::Asset* asset : *header.assets()) read_checked(file, *asset->data());
  }
  for (const stored::Extent* weight : *header.weights()) locate(file, *weight);
  return header;
}

void verify_weights(const Bytes& file, const stored::Artifact& header) {
  for (const stored::Extent* weight : *header.weights()) read_checked(file, *weight);
}

std::string_view locate(const Bytes& file, const stored::Extent& extent) {
  return file.slice(extent.offset(), extent.size()).view;
}

}  // namespace flambeau
