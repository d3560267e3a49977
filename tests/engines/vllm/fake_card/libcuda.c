/* The driver symbols that vLLM's extensions link against. 100 is CUDA_ERROR_NO_DEVICE. */
int cuGetProcAddress_v2(void) { return 100; }
int cuPointerGetAttribute(void) { return 100; }
int cuTensorMapEncodeTiled(void) { return 100; }
