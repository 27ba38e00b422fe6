// An OpenCL layer that gives each device no float64, and the limits in the environment, which any
// model then breaks. It builds
// no program in which `double` is the device's own.
#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_layer.h>
#include <stdlib.h>
#include <string.h>

static struct _cl_icd_dispatch own;
static const struct _cl_icd_dispatch* next;

static cl_int device_info(cl_device_id device, cl_device_info which, size_t bytes, void* answer,
                          size_t* given) {
  const char* limit = which == CL_DEVICE_DOUBLE_FP_CONFIG      ? "0"
                      : which == CL_DEVICE_MAX_WORK_GROUP_SIZE ? getenv("MOST_THREADS")
                      : which == CL_DEVICE_MAX_PARAMETER_SIZE  ? getenv("MOST_ARGUMENT_BYTES")
                      : which == CL_DEVICE_MAX_MEM_ALLOC_SIZE  ? getenv("LARGEST_BUFFER")
                                                               : NULL;
  if (limit == NULL) return next->clGetDeviceInfo(device, which, bytes, answer, given);
  *(cl_ulong*)answer = strtoul(limit, NULL, 10);
  return CL_SUCCESS;
}

static cl_program create_program(cl_context context, cl_uint count, const char** texts,
                                 const size_t* sizes, cl_int* status) {
  const char* word = memmem(texts[0], sizes[0], "double", 6);
  if (word != NULL && word != memmem(texts[0], sizes[0], "double float", 12)) {
    *status = CL_INVALID_VALUE;
    return NULL;
  }
  return next->clCreateProgramWithSource(context, count, texts, sizes, status);
}

static cl_mem refuse_buffer(cl_context, cl_mem_flags, size_t, void*, cl_int*) { return NULL; }

static cl_int refuse_launch(cl_command_queue, cl_kernel, cl_uint, const size_t*, const size_t*,
                            const size_t*, cl_uint, const cl_event*, cl_event*) {
  return CL_OUT_OF_RESOURCES;
}

cl_int clGetLayerInfo(cl_layer_info which, size_t bytes, void* answer, size_t* given) {
  if (which != CL_LAYER_API_VERSION) return CL_INVALID_VALUE;
  if (answer != NULL) *(cl_layer_api_version*)answer = CL_LAYER_API_VERSION_100;
  if (given != NULL) *given = bytes;
  return CL_SUCCESS;
}

cl_int clInitLayer(cl_uint count, const struct _cl_icd_dispatch* below, cl_uint* own_count,
                   const struct _cl_icd_dispatch** ours) {
  next = below;
  own.clGetDeviceInfo = device_info;
  own.clCreateProgramWithSource = create_program;
  if (getenv("LARGEST_BUFFER") != NULL) own.clCreateBuffer = refuse_buffer;
  if (getenv("MOST_ARGUMENT_BYTES") != NULL) own.clEnqueueNDRangeKernel = refuse_launch;
  *own_count = count;
  *ours = &own;
  return CL_SUCCESS;
}
