import java.lang.management.ManagementFactory;

/** Makes garbage and asks for collections. It also stops the world for thread dumps, which collect nothing. */
public class Garbage {
    public static void main(String[] arguments) {
        byte[][] kept = new byte[20_000][];
        for (int number = 0; number < Integer.parseInt(arguments[0]); number++) {
            kept[number % kept.length] = new byte[1000];
            if (number % 100_000 == 0) {
                System.gc();
                ManagementFactory.getThreadMXBean().dumpAllThreads(false, false);
            }
        }
    }
}
