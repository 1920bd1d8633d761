import django.core.validators
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('ra_django', '0004_site_record_and_counter_salt'),
    ]

    operations = [
        migrations.AlterField(
            model_name='overloadguard',
            name='max_queue_ms',
            field=models.PositiveIntegerField(blank=True, help_text='Milliseconds, such as 500. A request that would be queued for longer gets 503.', null=True, validators=[django.core.validators.MinValueValidator(10), django.core.validators.MaxValueValidator(600000)], verbose_name='longest wait in the queue'),
        ),
    ]
