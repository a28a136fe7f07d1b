/* What all launchers of version 1 have in common. It never changes, so those of any releases can be used together. */
#ifndef HOCKET_EXPORT_V1
#define HOCKET_EXPORT_V1

enum {
  HOCKET_SUCCESS = 0,
  HOCKET_ERROR_ARGUMENT = 1, /* bad, or not what the kernel was compiled for; nothing was launched */
  HOCKET_ERROR_CUBIN = 2,    /* not the cubin that the launcher was written for */
  HOCKET_ERROR_DRIVER = 3
};

/* A flag of a launch: the kernel may start before the previous one in the stream has ended. */
enum { HOCKET_PROGRAMMATIC_DEPENDENT_LAUNCH = 1 };

typedef struct {
  int code;            /* one of the above */
  int driver_error;    /* the CUresult of a HOCKET_ERROR_DRIVER */
  const char* message; /* never null, and never to be freed */
} hocket_status;

struct CUstream_st;

#endif
